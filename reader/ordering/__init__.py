"""Which rows make up each step. It is all arithmetic, and reads no row."""
