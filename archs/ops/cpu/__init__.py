"""The operations of a forward pass for Linux, as kernels in the language of `quant.cpu`."""
