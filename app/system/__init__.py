"""This machine's memory, and the user's settings and text files."""
