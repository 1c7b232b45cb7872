"""One file an API: its request, translated into a `Generation`, and its shapes for the answer."""
