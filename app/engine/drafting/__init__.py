"""Guessing the next tokens, so that one pass can confirm several."""
