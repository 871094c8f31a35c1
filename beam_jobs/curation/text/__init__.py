"""Text as arrays, for the stages that measure and compare it."""
