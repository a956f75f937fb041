"""DINOv2 on photos that are larger than its trained size: how near to stock, and how fast.

python -m benchmarks.images photo.jpg another.jpg
"""

import argparse
import copy
import functools
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers
from matplotlib.image import imread
from torch.nn import functional

import lfattn
from benchmarks import record, turns
from benchmarks.race import seconds_of
from examples.common import command
from lfattn.core.table import format_table

_MEAN, _SPREAD = 0.45, 0.226  # of ImageNet's pixels
_ROUNDS = 7


def pixels_of(path: Path, size: int) -> torch.Tensor:
    photo = torch.tensor(imread(path))[..., :3].permute(2, 0, 1)[None]
    photo = photo if photo.is_floating_point() else photo / 255
    return (functional.interpolate(photo, size, mode="bicubic", antialias=True) - _MEAN) / _SPREAD


def measure(stock: Any, photos: torch.Tensor) -> dict[str, dict[str, float]]:
    models = {"stock": stock, "bare patch": lfattn.patch(copy.deepcopy(stock))}
    models["window=512"] = lfattn.patch(copy.deepcopy(stock), window=512)
    features = {name: model(photos).pooler_output for name, model in models.items()}
    steps = {name: functools.partial(model, photos) for name, model in models.items()}
    timers = {name: functools.partial(seconds_of, x, "cpu") for name, x in steps.items()}
    seconds = turns.in_turn(timers, _ROUNDS)
    return {
        name: {
            "least cosine with stock": float(torch.cosine_similarity(x, features["stock"]).min()),
            "seconds": statistics.median(seconds[name]),
        }
        for name, x in features.items()
    }


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("photos", type=Path, nargs="+", help="in colour")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--size", type=int, default=896, help="pixels on each side")
    parser.add_argument("--out", type=Path, default=record.DATA / "quality", help="for the data")
    options = parser.parse_args(arguments)
    photos = torch.cat([pixels_of(x, options.size) for x in options.photos])
    methods = measure(transformers.AutoModel.from_pretrained(options.model), photos)
    sizes = {"model": options.model, "size": options.size, "photos": len(photos)}
    record.write(options.out / "images.json", "cpu", sizes | {"methods": methods})
    rows = [[name, *(f"{x:.3f}" for x in found.values())] for name, found in methods.items()]
    print(format_table([["", *methods["stock"]], *rows]))


if __name__ == "__main__":
    with command.reporting_errors():
        main()
