"""Applying a patch: find the encoders, choose the settings, try them, and apply them."""
