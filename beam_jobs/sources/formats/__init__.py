"""Bytes to records: a module for each format, and the table that lists them."""
