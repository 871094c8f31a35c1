"""Runs a fastText classifier over its mapped file. The fastText libraries would read it into each worker's memory."""
