"""What a dataset holds already, and what a run must add to it or bring back."""
