"""What a segment has beside its tokens. Each payload is one file here, and one line in `table.py`."""
