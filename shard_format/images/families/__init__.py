"""The families of models that take images. Each is one file here, and one line in `table.py`."""
