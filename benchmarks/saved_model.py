"""Patches the stock model in a folder, and times a forward for each line of input.

It uses nothing that the first release lacks.
"""

import sys
import time
from pathlib import Path

import torch

import lfattn

if __name__ == "__main__":
    stock, inputs = torch.load(Path(sys.argv[1]), weights_only=False)
    model = lfattn.patch(stock)
    for _ in sys.stdin:
        start = time.perf_counter()
        with torch.no_grad():
            float(model(**inputs)[0][0, 0, 0])  # which waits for a GPU
        print(time.perf_counter() - start, flush=True)
