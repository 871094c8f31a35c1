"""One module for each command: `declare` adds its flags, and `run` does it."""
