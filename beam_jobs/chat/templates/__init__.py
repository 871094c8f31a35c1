"""Renders a chat with its template, and locates the trained tokens."""
