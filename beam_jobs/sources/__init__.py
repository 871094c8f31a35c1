"""Input files to blocks of examples. `table.py` lists the formats, and each has a module of its own."""
