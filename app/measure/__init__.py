"""A model's speed and perplexity."""
