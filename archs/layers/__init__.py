"""The parts from which families are built, each with its forward pass and its state."""
