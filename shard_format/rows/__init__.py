"""What a row holds, and its bytes."""
