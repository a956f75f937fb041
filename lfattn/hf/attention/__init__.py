"""transformers' mask and attention functions, for the exact backend and for patched models."""
