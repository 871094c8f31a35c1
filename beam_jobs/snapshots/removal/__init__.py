"""Takes records out of a dataset, and keeps them out."""
