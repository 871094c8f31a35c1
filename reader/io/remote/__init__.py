"""Reads rows from an object store: whole shards ahead of need, through a bounded cache on the local disk."""
