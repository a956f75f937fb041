"""Longformer attention (sliding window, dilation, global tokens) as a PyTorch custom op."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a zip of the repo, or a checkout without links, backends/ and kernels/ lie only beside us.
if not Path(__file__).with_name("backends").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

from lfattn.backends.selection import use_backend
from lfattn.core import torch_private
from lfattn.core.call import ContentBias
from lfattn.core.dependencies import relying_on
from lfattn.core.errors import BackendError, DependencyError, UnsupportedModelError
from lfattn.core.on_import import on_import
from lfattn.ops import flops
from lfattn.ops.diagonal import diagonal_mm
from lfattn.ops.functional import sliding_window
from lfattn.ops.onnx import exporters
from lfattn.tools.plot import plot_pattern

if TYPE_CHECKING:
    from lfattn.hf import (
        BackendLayer,
        Collator,
        Description,
        LayerDescription,
        describe,
        from_pretrained,
        patch,
        question_mask,
        shard_sequence,
        unpatch,
    )

__version__ = "0.3.0"

__all__ = [
    "BackendError",
    "BackendLayer",
    "Collator",
    "ContentBias",
    "DependencyError",
    "Description",
    "LayerDescription",
    "UnsupportedModelError",
    "describe",
    "diagonal_mm",
    "from_pretrained",
    "patch",
    "plot_pattern",
    "question_mask",
    "shard_sequence",
    "sliding_window",
    "unpatch",
    "use_backend",
]


def _install(module: str) -> None:
    importlib.import_module(module).install()


on_import("torch.utils.flop_counter", flops.register)
on_import("torch.distributed.tensor", lambda: importlib.import_module("lfattn.ops.sharding"))
on_import("torch.onnx", exporters.register_refusals)
on_import(torch_private.ONNX_EXPORTER, exporters.register)
# So that patched checkpoints load through these libraries' own functions.
on_import("transformers.modeling_utils", lambda: _install("lfattn.hf.storage.hooks"))
on_import("peft", lambda: _install("lfattn.hf.storage.peft_hooks"))


def __getattr__(name: str) -> Any:
    # The public names that are not bound above need transformers, which is slow to import.
    if name in __all__:
        importlib.import_module("transformers")
        with relying_on("transformers", f"lfattn.{name}"):
            _install("lfattn.hf.storage.hooks")
            return getattr(importlib.import_module("lfattn.hf"), name)
    raise AttributeError(f"module 'lfattn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
