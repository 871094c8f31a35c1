"""Delivery to PyTorch. Nothing here imports Grain, which imports JAX wherever that is installed.

A batch is a function of its step, so a DataLoader's workers simply take the steps in turn.
"""
