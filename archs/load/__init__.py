"""From a checkpoint to a network: settings, tensors and the plan of a load."""
