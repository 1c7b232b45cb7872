"""Everything between a user and a network: text, generation and the interfaces."""
