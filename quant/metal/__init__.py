"""Metal kernels for products, and the check that every Metal kernel passes at first use."""
