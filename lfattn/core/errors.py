"""The exceptions that lfattn raises besides ValueError and TypeError."""


class BackendError(RuntimeError):
    """A backend can't serve this call. The message gives the reason and the fix."""


class BrokenBackendError(BackendError):
    """A backend is installed and ought to serve this call, but fails to load or build."""


class WrongKernelError(BrokenBackendError):
    """One variant of a backend's kernels gave wrong results in its trial."""


class UnsupportedModelError(ValueError):
    """`patch` or `shard_sequence` can't serve this model, and has left it untouched."""


class DependencyError(RuntimeError):
    """A release of torch, transformers or PEFT no longer does what lfattn relies on."""
