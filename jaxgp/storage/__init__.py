"""Posteriors in safetensors files. Loading one runs no code from the file."""

from jaxgp.storage.posteriors import load, save

__all__ = ["load", "save"]
