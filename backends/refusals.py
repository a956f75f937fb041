"""The calls that several backends turn down, each with its reason and fix."""

from lfattn.call import Call
from lfattn.errors import BackendError


def decline_content(backend: str, call: Call) -> None:
    if call.content is not None:
        raise BackendError(
            f"The {backend} backend's fused kernels take no ContentBias, which DeBERTa uses. "
            "Use LFATTN_BACKEND=auto."
        )
