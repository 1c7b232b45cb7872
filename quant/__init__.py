"""Model files, packed weights and their matrix products."""
