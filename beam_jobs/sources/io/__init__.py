"""A file's bytes: local or remote, compressed or in an archive."""
