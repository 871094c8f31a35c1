"""Images: how they are decoded and stored, and what each family of models makes of them.

They stay encoded until a host needs them, as pixels are a hundred times their size. A family works out an image's
tokens in plain Python; the launch tries that against the real processor, and the reader checks every image's count.
Images of one size have the same tokens, so whatever knows a record by its tokens adds their hashes.
"""
