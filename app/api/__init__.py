"""The Python API: loading a model, and what a loaded model does."""
