"""After lfattn changes, does torch compile afresh, though its disk cache is warm?"""

import shutil
import threading

import pytest
import torch

import lfattn
from compile_tests.support.tools import ROOT, qkv, run_python

PROGRAM = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import torch, lfattn
    from torch._dynamo.utils import counters

    torch.compiler.config.cache_key_tag = "the user's own"
    x, grad = torch.ones(2, 1, 1, 4, 2)
    value = x.clone().requires_grad_()
    torch.compile(lfattn.sliding_window, fullgraph=True)(x, x, value, (1, 0)).backward(grad)
    assert torch.compiler.config.cache_key_tag == "the user's own"
    print(counters["aot_autograd"]["autograd_cache_hit"], float(value.grad.max()))
"""


@pytest.mark.sweep
def test_a_changed_backward_is_noticed(tmp_path):
    def hits_and_gradient():
        # The second spares each process Inductor's trial builds. No kernel is built here.
        return run_python(PROGRAM, tmp_path, LFATTN_BACKEND="chunks", TORCHINDUCTOR_VEC_ISA_OK=1)

    shutil.copytree(ROOT / "lfattn", tmp_path / "lfattn")
    assert hits_and_gradient() == "0 1.5"
    assert hits_and_gradient() == "1 1.5"
    line = "grads[at] = grad\n"
    (file,) = (x for x in (tmp_path / "lfattn").rglob("*.py") if line in x.read_text())
    file.write_text(file.read_text().replace(line, "grads[at] = grad_out\n"))
    assert hits_and_gradient() == "0 1.0"


def test_any_thread_has_the_key_and_keeps_its_own_entries():
    seen = {}

    def backend(graph, _):
        seen.update(torch._inductor.config.unsafe_marked_cacheable_functions)
        return graph

    def compile_here():
        with torch._inductor.config.patch(unsafe_marked_cacheable_functions={"mine": "1"}):
            torch.compile(lfattn.sliding_window, backend=backend)(*qkv(), 4)

    with lfattn.use_backend("chunks"):
        thread = threading.Thread(target=compile_here)
        thread.start()
        thread.join()
    assert seen.keys() == {"mine", "lfattn"}
