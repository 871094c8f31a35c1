"""The quality rules, and what they measure."""
