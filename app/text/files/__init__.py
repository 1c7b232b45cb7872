"""Builds a tokenizer from a GGUF file or a folder."""
