"""Paged tensors in safetensors files: `saved` reads them, and `tensorfile` writes them."""
