"""Files and objects, local or remote."""
