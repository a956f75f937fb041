"""Sphinx's settings for `make docs`, which takes any warning for an error."""

import inspect
import re
import warnings
from typing import Any

from sphinx.application import Sphinx
from sphinx.util import logging

import lfattn

project, author, release = "lfattn", "The lfattn authors", lfattn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_external_toc"]

# The source is the whole repository, so that the links which work in the Markdown work here too.
include_patterns = ["*.md", "docs/*.md"]
external_toc_path = "docs/toc.yml"
myst_heading_anchors = 3
# It inspects every live object, and one of torch's then warns that it is deprecated.
warnings.filterwarnings("ignore", category=FutureWarning, module="sphinx_external_toc")

default_role = "literal"  # the docstrings quote code as Markdown does
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True

html_theme = "furo"
html_title = f"lfattn {release}"
html_show_copyright = False


def require_public_names(app: Sphinx, environment: Any) -> None:
    """Each must be in the reference, with a docstring that names all its arguments or fields."""
    warn = logging.getLogger(__name__).warning
    for name in lfattn.__all__:
        value = getattr(lfattn, name)
        if f"lfattn.{name}" not in environment.domains["py"].objects:
            warn(f"docs/api.md lacks lfattn.{name}.")
        # Tuples and dataclasses make up a docstring from their signature.
        if not value.__doc__ or value.__doc__.startswith(f"{name}("):
            warn(f"lfattn.{name} has no docstring.")
        elif not (isinstance(value, type) and issubclass(value, Exception)):
            described = re.findall(r"^ *(\w+): ", value.__doc__, re.MULTILINE)
            for argument in inspect.signature(value).parameters.keys() - described:
                warn(f"The docstring of lfattn.{name} doesn't describe {argument}.")


def setup(app: Sphinx) -> None:
    app.connect("env-check-consistency", require_public_names)
