"""The `tokenmill` command. It stands above `beam_jobs` and `reader`, which do not import each other."""
