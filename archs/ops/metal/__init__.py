"""Metal kernels for a Mac's GPU, each checked against its plain-MLX twin at first use."""
