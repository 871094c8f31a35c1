"""Decontamination. `benchmarks` reads test items, `evidence` says what to search for, and `detector` finds that."""
