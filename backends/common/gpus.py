"""Which GPUs our kernels can serve. Asked before a compiler is imported, and remembered."""

import functools

import torch

from lfattn.core.errors import BackendError


def check_capability(backend: str, device: torch.device) -> None:
    if device.type == "cuda" and not torch.version.hip and capability(device) < (8, 0):
        major, minor = capability(device)
        raise BackendError(
            f"The {backend} backend needs compute capability 8.0 or later, got {major}.{minor}. "
            "Use LFATTN_BACKEND=auto."
        )


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)
