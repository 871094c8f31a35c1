"""Reads a record in any layout as a chat in one form."""
