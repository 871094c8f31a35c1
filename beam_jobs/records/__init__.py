"""Records to documents, in blocks."""
