"""The ops as torch sees them: their rules for autograd, compiling, export and DTensors."""
