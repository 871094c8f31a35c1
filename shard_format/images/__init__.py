"""Images: how they are decoded and stored, and what each family of models makes of them."""
