"""This model was patched by lfattn, which must be installed to load it."""

from lfattn.hf import SavedConfig

__all__ = ["SavedConfig"]
