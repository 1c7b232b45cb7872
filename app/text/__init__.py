"""Text to tokens and back: tokenizers, chat templates, reply parsing and constrained output."""
