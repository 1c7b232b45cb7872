"""Model families and the blocks that they share."""
