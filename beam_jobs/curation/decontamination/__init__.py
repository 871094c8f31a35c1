"""Decontamination. `benchmarks` reads test items, `evidence` says what to search for, and `detector` finds that.

Only letters and digits are compared, and a Chinese, Japanese or Korean character counts as three. At the default
threshold of 30%, *most* of a text is 65%, which is halfway to the whole.

- A question of 32 letters or more is found by all of it, or by most of it, however that is broken up. It is also found
  by 30% of it, if that is 48 letters from its start or 64 close together.
- A shorter question is found with its choices or its answer next to it. Together they need 24 letters.
- An answer, a solution or a passage is found by most of it, and by 64 letters at least.
"""
