"""What runs at each call of a patched model."""
