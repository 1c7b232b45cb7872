"""A reply while it is generated: what reads its tokens, and what constrains them."""
