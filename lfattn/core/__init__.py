"""The values that all layers share: a call, its pattern and masks, their checks, and the errors."""
