"""Raises the length limits of tokenizers, sentence models and pipelines to their model's."""
