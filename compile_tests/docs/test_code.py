"""Does each page's code run, and print and write what the page says?"""

import json
import subprocess
import sys

import pandas
import pytest
import torch
from huggingface_hub.constants import HF_HOME
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

import lfattn
from compile_tests.docs.manual import TEXTS, blocks, follow, shell_lines
from lfattn.kernels import cache

WITH_OWN_TEST = ("corpus.md", "fine-tuning.md")
SHOW_THEIR_OUTPUT = ("exact.md", "quickstart.md")


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "name", [x for x in TEXTS if x not in WITH_OWN_TEST and (blocks(x, "python") or shell_lines(x))]
)
def test_the_code_runs(name, tmp_path):
    # For this page alone: transformers imports it wherever it is installed.
    if "import Int8" in TEXTS[name]:
        pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps")
        subprocess.run([*pip, "--target", tmp_path / "site", "torchao==0.18.0"], check=True)
    printed = follow(name, tmp_path)
    if name in SHOW_THEIR_OUTPUT:
        (shown,) = blocks(name, "text")
        assert shown in printed


@pytest.mark.sweep
def test_plain_trainer_trains_the_recipes_weights(tmp_path):
    printed = follow("fine-tuning.md", tmp_path)
    assert "Accuracy: " in printed
    assert printed.count("'score'") == 1  # from the pipeline that loads the saved folder
    found, expected = (
        load_file(tmp_path / x / "model.safetensors") for x in ("classifier", "by-recipe")
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.sweep
def test_workers_give_the_vectors_of_one_process(tmp_path):
    # Ray stays on loopback. Without this file, it asks cloud providers' addresses where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    local = {"HOME": tmp_path, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0}
    follow("corpus.md", tmp_path, HF_HOME=HF_HOME, LFATTN_CACHE_DIR=cache.folder(), **local)

    texts = [json.loads(x)["text"] for x in (tmp_path / "corpus.jsonl").read_text().splitlines()]
    model = lfattn.patch(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"))
    expected = model.encode(texts, convert_to_tensor=True)
    for table in (
        pandas.read_json(tmp_path / "vectors.jsonl", lines=True),
        pandas.read_parquet(tmp_path / "vectors"),
    ):
        found = torch.stack([torch.tensor(x) for x in table.sort_values("id")["vector"]])
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
