"""Bytes to records: a module for each format, and the table that lists them.

Every stored byte is data, padding or the cause of an error. Python's readers of xz, bzip2, tar, zip and Arrow stop
silently at the end of a first part, so we join the parts or account for the bytes ourselves.
"""
