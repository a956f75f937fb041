"""Users meet each new release of a dependency before we do. What then fails must say so."""

import contextlib
import sys
from collections.abc import Iterator

from lfattn.core.errors import DependencyError

LAST_TESTED = {"torch": "2.16", "transformers": "5.27", "peft": "0.22"}


def changed(package: str, problem: str) -> DependencyError:
    tested = LAST_TESTED[package]
    return DependencyError(
        f"{problem}. This is {package} {sys.modules[package].__version__}, and the last that "
        f"lfattn was tested with is {tested}. Upgrade lfattn, or run "
        f"pip install '{package}=={tested}.*'."
    )


@contextlib.contextmanager
def relying_on(package: str, feature: str) -> Iterator[None]:
    """For a block that looks up names of `package`."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise changed(package, f"lfattn lacks what it needs for {feature} ({error})") from error
