"""What follows from a file's replacement by a new version."""
