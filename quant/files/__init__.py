"""GGUF and safetensors files, read by their headers, and what can be wrong with them."""
