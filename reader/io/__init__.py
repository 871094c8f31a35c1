"""Reads rows from their shards."""
