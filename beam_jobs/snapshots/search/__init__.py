"""Finds a dataset's records."""
