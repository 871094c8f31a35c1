"""Every way to change a dataset: append, replace, remove, undo, purge and clean, over one commit."""
