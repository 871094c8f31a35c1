"""Llama 3's rank file as a tokenizer.json, by transformers' converter."""

import sys

from transformers.convert_slow_tokenizer import TikTokenConverter

tokenizer = TikTokenConverter(sys.argv[1]).converted()
tokenizer.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>"])
tokenizer.save(sys.argv[2])
