"""What `tokenmill curate` writes.

A corpus is a dataset whose tokens are bytes, whose rows each hold one document, and whose shards are Parquet. Only
`output/shard_files.py` knows the last, so the same code plans, deduplicates, commits, corrects and purges both.
"""
