"""Hugging Face support. It needs the `hf` extra, but only once it is used."""

from swapstore.hf.pretrained import from_pretrained

__all__ = ["from_pretrained"]
