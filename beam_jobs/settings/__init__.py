"""The settings of a job: how they are declared, and checked together."""
