"""Writing a model as a standard MLX folder."""
