"""The menu-bar chat: a small native window round the chat page."""
