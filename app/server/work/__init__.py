"""The thread that owns the models, and what it is asked to do. It knows nothing of HTTP."""
