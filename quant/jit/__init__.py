"""A small vector language on LLVM, and its thread pool. It knows nothing of models."""
