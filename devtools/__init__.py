"""The programs behind `make` that are neither tests nor benchmarks."""
