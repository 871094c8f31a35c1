"""Rows to the arrays of a batch, and their delivery."""
