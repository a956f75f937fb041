"""What a patch keeps on a model: its settings, its family's traits, and each layer's pattern."""
