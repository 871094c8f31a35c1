"""Runs the steps on a few records, in this process, and writes nothing."""
