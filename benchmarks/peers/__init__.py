"""Each peer is a script, run as a whole process in the environment that it needs."""
