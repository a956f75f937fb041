"""A kernel's CUDA source: from the cache, or else from TVM."""

from pathlib import Path

from lfattn.core.errors import BackendError
from lfattn.kernels import cache
from lfattn.kernels.tvm import toolchain
from lfattn.kernels.tvm.cuda.interface import Variant


def stem(variant: Variant) -> str:
    """Holds nothing of this machine or of TVM's, so that a folder built elsewhere serves."""
    here = Path(__file__).parent
    inputs = [here / "interface.py", here / "product.py", here / "tiles.py", here.parent / "ir.py"]
    return cache.stem("-".join(("cuda", *variant)), inputs, toolchain.RELEASE)


def generate(variant: Variant) -> str:
    if not toolchain.has_compiler():
        raise BackendError(
            f"The tvm backend needs TVM, or its CUDA kernels in {cache.folder()}. Run "
            f"{toolchain.INSTALL}, or run `lfattn build FOLDER` where TVM and this same lfattn "
            "are installed, and set LFATTN_CACHE_DIR to a copy of that folder."
        )
    return str(toolchain.import_generator("lfattn.kernels.tvm.cuda.product").generate(variant))


def source(variant: Variant) -> str:
    if path := cache.find(stem(variant), ".cu"):
        return path.read_text()
    text = generate(variant)
    cache.try_save(stem(variant), ".cu", text.encode())
    return text
