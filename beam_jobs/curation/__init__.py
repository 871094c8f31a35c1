"""The filters, edits and deduplication that come before tokenizing. `stages.py` has their order."""
