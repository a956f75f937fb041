"""All that is particular to a family of models."""
