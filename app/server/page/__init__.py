"""The chat page: its files, the routes behind it and its Markdown."""
