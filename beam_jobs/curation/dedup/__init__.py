"""Deduplication. `signatures` hashes a block, `buckets` pairs up similar records, and `choice` decides which stay.

`rounds` lists those steps, `routing` carries the mail between them, and `key_index` keeps the keys for an append.
"""
