"""What the releases wrote and offered. `tests/golden/writer-N` was recorded with the code of release N.

Never record one again: a test here that fails means that a user's dataset or program would break.
"""
