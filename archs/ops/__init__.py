"""The heavy operations: defined in plain MLX, and overridden in `metal` and `cpu`."""
