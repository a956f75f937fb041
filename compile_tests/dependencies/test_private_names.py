"""Which private names of its dependencies does lfattn use, and what happens when one goes?"""

import ast
import re

import pytest

from compile_tests.support.tools import ROOT, run_python

TORCH, TRANSFORMERS = "lfattn/core/torch_private.py", "lfattn/hf/transformers_private.py"
# Each name, and without it each feature's outcome: right, or an error that names this dependency.
# Before you add one, see "Private names" in docs/architecture.md.
NAMES = {
    "_profiler_enabled": {},
    "_current_level": {},
    "_dispatch_keys": {},
    "_dispatch_tls_local_include_set": {},
    "_empty_strided_cpu": {"fast_paths": "right"},
    "_empty_strided_cuda": {"fast_paths": "right"},
    "_scaled_dot_product_flash_attention_for_cpu": {"fast_paths": "right"},
    "_scaled_dot_product_flash_attention_for_cpu_backward": {"fast_paths": "right"},
    "_efficient_attention_forward": {"fast_paths": "right"},
    "_efficient_attention_backward": {"fast_paths": "right"},
    "_are_functorch_transforms_active": {"compiled": "right"},
    "get_eval_frame_callback": {"compiled": "right"},
    "unsafe_marked_cacheable_functions": {"compiled": "right"},
    "_load_from_state_dict": {},  # torch's own error then tells of a longer position table
    "_check": {"compiled": "torch"},
    "_compiled_call_impl": {},
    **{
        f"{whose}_{kind}_hooks": {"loading_projections": "right"}
        for whose in ("", "_global")
        for kind in ("forward_pre", "forward", "backward_pre", "backward")
    },
    "_hf_hook": {},  # a model that has one is then refused, as wrapped by another library
    "_old_forward": {},
    "_execution_engine": {"checkpointing": "torch"},
    "_assert_async": {"on_a_gpu": "torch"},
    "onnx_impl": {"onnx": "torch"},
    "current_tracer": {"onnx": "torch"},
    "_orig_mod": {"wrapped": "torch"},
    "_checkpoint_wrapped_module": {"wrapped": "torch"},
    "_fsdp_wrapped_module": {"wrapped": "torch"},
    "_attn_implementation": {"training": "transformers", "loading": "transformers"},
    "_adjust_missing_and_unexpected_keys": {"loading_projections": "transformers"},
    "_upload_modified_files": {"pushing": "transformers"},
    "_experts_implementation": {},  # the saved guard, which then no longer survives a stock save
    "_supports_sdpa": {"backend": "right"},
    "_supports_flash_attn": {"backend": "right"},
    "_supports_flex_attn": {"backend": "right"},
    "_can_set_attn_implementation": {"backend": "right"},
    "_active_collector": {"backend": "right"},
}
# The private modules in which some of them lie.
MODULES = {
    "_C": {"fast_paths": "right"},
    "_dynamo": {"fast_paths": "right"},
    "_inductor": {"compiled": "right"},
    "_internal": {"onnx": "torch"},
    "_core": {"onnx": "torch"},
    "_torchlib": {"onnx": "torch"},
    "_torchlib_registry": {"onnx": "torch"},
}
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}
# Strings that name things of our own: ops, and the ends of other names.
OWN = re.compile(
    r"_(lfattn|sliding_window|uncaptured|agree|(global|ptr|batch|head|token|hook|stride_)$)"
)


def private_words(file):
    """Those that it reaches by attribute, import, keyword or string, and doesn't define itself."""
    used, defined = set(), set(NAMED_TUPLE)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            used.update(".".join(paths).split("."))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            used.update([] if "::" in str(node.value) else re.split("[.:]", str(node.value)))
        elif isinstance(node, ast.keyword):
            used.add(node.arg or "")
        elif isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Name):
            defined.add(node.id if isinstance(node, ast.Name) else node.name)
    return {x for x in used - defined if re.match("_[a-zA-Z]", x) and not OWN.match(x)}


def test_all_are_listed_and_lie_in_one_module_for_each_dependency():
    files = [x for top in ("lfattn", "backends", "kernels") for x in (ROOT / top).rglob("*.py")]
    found = {str(x.relative_to(ROOT)): words for x in files if (words := private_words(x))}
    assert found.keys() == {TORCH, TRANSFORMERS}, found
    assert found[TORCH] | found[TRANSFORMERS] == {x for x in NAMES | MODULES if x[0] == "_"}


@pytest.mark.sweep
@pytest.mark.parametrize("share", range(4))
def test_without_each(share):
    """With all of them, every feature is right."""
    features = {feature: "right" for outcomes in NAMES.values() for feature in outcomes}
    trials = [*NAMES.items(), *MODULES.items(), ("no_word_at_all", features)][share::4]
    trials = {word: {"training": "right", "loading": "right"} | more for word, more in trials}
    printed = run_python(
        "import sys; from compile_tests.dependencies import renamed; renamed.main(sys.argv[1:])",
        *(",".join([word, *outcomes]) for word, outcomes in trials.items()),
        LFATTN_BACKEND="chunks",
    )
    assert printed.splitlines() == [" ".join([word, *x.values()]) for word, x in trials.items()]
