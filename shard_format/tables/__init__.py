"""What a dataset stores beside its rows."""
