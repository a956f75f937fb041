import os

import pytest

# These need qemu and a cross compiler: see `make test-arm`.
_WANTED = os.environ.get("LFATTN_TEST_MODE") == "arm"
collect_ignore_glob = [] if _WANTED else ["test_*.py"]


def pytest_configure():
    """One message, in place of a failure of every test."""
    if _WANTED:
        from compile_tests.support.arm import require_tools

        try:
            require_tools()
        except RuntimeError as error:
            raise pytest.UsageError(str(error)) from None
