import contextlib

from lfattn.backends import plans
from lfattn.kernels.triton import direct


def forget():
    plans.clear()
    direct.known_kernels.cache_clear()


@contextlib.contextmanager
def own_plans():
    """For patches of what plans are made from: no plan gets into the block, and none gets out."""
    forget()
    try:
        yield
    finally:
        forget()
