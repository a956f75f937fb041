"""What stands around a patched model's `forward`, and around its parts."""
