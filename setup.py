"""For Beam's `--setup_file`, which stages this file to workers. The settings are in pyproject.toml."""

from setuptools import setup

setup()
