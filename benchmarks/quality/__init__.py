"""How good the answers of real models are, patched and stock, with no training."""
