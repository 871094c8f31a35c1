"""Finds the files that an input stands for."""
