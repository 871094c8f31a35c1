"""Reads a record in any layout as a chat in one form.

That happens before any template sees it, so that its hashes do not depend on the tokenizer. What one template needs,
such as reasoning in tags, is done when rendering (`templates/dialect.py`).
"""
