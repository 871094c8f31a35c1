"""`--mask-pii`: replaces e-mail addresses and public IP addresses with reserved ones."""
