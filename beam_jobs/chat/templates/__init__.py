"""Renders a chat with its template, and locates the trained tokens.

No code knows a model's name: headers, terminators and the form of tool calls are learned by rendering probes, with the
tools and variables that the chat has. The mask is stored as a per-token column, which compresses to almost nothing and
which the packers need not know of.
"""
