"""Saved conversations, shared by the terminal chat and the chat page."""
