"""What runs once for each patch: find the encoder, plan, verify and apply."""
