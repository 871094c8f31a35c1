"""Chats, pairs and prompts to segments."""
