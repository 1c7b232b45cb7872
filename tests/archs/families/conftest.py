from reference.checks import kernels  # noqa: F401
