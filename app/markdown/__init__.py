"""The Markdown rules that the terminal and the page share."""
