import gc
import os
import shutil
import tempfile

# Test processes share the cores, so their idle threads must not spin. torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# `Trainer` and pipelines would move to a GPU, where their seeds give other results.
if "LFATTN_TEST_MODE" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from benchmarks import telemetry

telemetry.turn_off()

# Each run gets fresh caches, so that what it compiles is really compiled. Its workers share them.
_scratch = tempfile.mkdtemp(prefix="lfattn-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{_scratch}/inductor"
os.environ.setdefault("LFATTN_CACHE_DIR", f"{_scratch}/kernels")
os.environ.pop("LFATTN_BACKEND", None)

# These need a GPU, or its rehearsal: see `make gpu-check`.
collect_ignore = [] if "LFATTN_TEST_MODE" in os.environ else ["gpu"]

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=150, derandomize=True, **_common)
settings.register_profile("long", max_examples=5000, print_blob=True, **_common)
settings.register_profile("unshrunk", settings.get_profile("quick"), phases=[Phase.generate])
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    firsts = {}
    for item in items:
        if mark := item.get_closest_marker("sweep_after_first"):
            case = item.callspec.params
            first = firsts.setdefault(item.function, case)
            if any(case[name] is not first[name] for name in mark.args or case):
                item.add_marker("sweep")


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.compiler.reset()
    # `patch` searches the heap for a model's holders. This keeps what outlives a test out of that.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()
    shutil.rmtree(_scratch, ignore_errors=True)
