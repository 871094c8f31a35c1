"""Chats: from a record, through the model's own template, to tokens and the spans that are trained."""
