"""Fine-tunes a small encoder with the recipes, patched and stock, on public labelled sets."""
