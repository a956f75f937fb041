"""Do `make gpu-check` and `make gpu-tune` draw the right conclusions?"""

import contextlib
import json
import os
import re
import sys
import time

import psutil
import pytest

from benchmarks import contenders, gpu, gpu_models, timing
from benchmarks.workload import Workload
from compile_tests.gpu import sanitizer
from compile_tests.support.rehearsal import gpu_stand_ins
from compile_tests.support.tools import run_python
from devtools import tune
from devtools.gpu_check import __main__ as check
from devtools.gpu_check import steps
from devtools.gpu_check.child import news_of
from devtools.gpu_check.ledger import FAILED, NOT_RUN, OK, UNFINISHED, Awaited, Ledger, Outcome
from lfattn.kernels.triton import tiles

TINY = Workload("cpu", "bfloat16", heads=1, length=64, size=16, window=16, globals=2)


def test_of_a_peers_variants_the_fastest_is_reported(monkeypatch):
    peer = contenders.DENSE_SDPA
    monkeypatch.setattr(gpu, "LEAD", contenders.ours("chunks"))
    monkeypatch.setattr(gpu, "RIVALS", (peer, peer, peer, contenders.CUDNN))
    # Each contender's forward, then its training step.
    monkeypatch.setattr(gpu, "median_times", lambda *_: [1, 2, 5, 6, 3, 9, 4, 8])
    result = gpu.measure_one(TINY, 1)
    assert [times[peer.name]["wall"] for times in result["times"].values()] == [3, 6]
    assert all(x["gpu"] > 0 and x["host"] > 0 for x in result["times"]["training"].values())
    assert gpu.report([result]).count(" 3.00x ") >= 2
    assert "cuDNN" not in gpu.report([result])


def test_a_gpu_time_that_was_not_seen_is_left_blank():
    times = timing.apart(lambda: None, "cpu", 1.0)._asdict()
    (row,) = gpu.compared("idle", {"lead": times}, "lead")
    assert (times["gpu"], row[3], row[6]) == (None, "", "")


@pytest.mark.sweep
@pytest.mark.parametrize("name", gpu_models.MODELS)
def test_whole_models_run_patched_and_stock(monkeypatch, name):
    monkeypatch.setattr(gpu, "LEAD", contenders.ours("loop"))
    result = gpu_models.measure_one(name, TINY, rounds=1, layers=1)
    assert [list(x) for x in result["times"].values()] == [["patched", "stock"]] * 2
    assert name in gpu_models.report([result])


def test_the_sanitizers_findings_fail_the_check(monkeypatch, tmp_path):
    tool = tmp_path / "bin" / "compute-sanitizer"
    tool.parent.mkdir()
    tool.write_text(
        f"#!{sys.executable}\nimport os, sys\n"
        "assert os.environ['PYTORCH_NO_CUDA_MEMORY_CACHING'] and '--error-exitcode' in sys.argv\n"
        "assert sys.argv[-2] == 'compile_tests.gpu.sanitizer'\n"
        "sys.exit('racecheck' in sys.argv)\n"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert sanitizer.find() == str(tool)
    assert [x for x in sanitizer.RUNS if sanitizer.findings(str(tool), *x)] == [
        ("racecheck", "tvm")
    ]


def test_each_result_is_printed_and_written_as_it_comes(tmp_path, capsys):
    ledger = Ledger(tmp_path / "found.json", "cpu")

    def written():
        return json.loads((tmp_path / "found.json").read_text())["results"]

    ledger.add(Awaited(["a", "b"], UNFINISHED))
    ledger.add(Awaited(["timing"], NOT_RUN))
    ledger.add(Outcome("a", OK))
    assert capsys.readouterr().out == "ok: a\n"
    assert (written()[OK], list(written()[UNFINISHED]), ledger.passed) == (["a"], ["b"], False)
    ledger.add(Outcome("b", NOT_RUN, "It needs TVM."))
    assert (list(written()[NOT_RUN]), ledger.passed) == (["b", "timing"], True)
    assert "not run: It needs TVM." in ledger.summary()
    ledger.add(Outcome("a", FAILED, "in its teardown"))
    assert (written()[FAILED], ledger.passed) == ({"a": "in its teardown"}, False)


@pytest.mark.sweep
def test_a_step_that_hangs_is_ended_with_what_it_started(tmp_path):
    test = tmp_path / "test_some.py"
    test.write_text(
        "import os, pathlib, time\n"
        "def test_quick(): pass\n"
        "def test_wrong(): assert 1 == 2\n"
        "def test_hangs():\n"
        "    pathlib.Path(__file__).with_name('pid').write_text(str(os.getpid()))\n"
        "    time.sleep(600)\n"
    )
    ledger, start = Ledger(tmp_path / "found.json", "cpu"), time.monotonic()
    for news in news_of(steps.tests, [str(test)], "", "rehearsal", seconds=30):
        ledger.add(news)
    assert time.monotonic() - start < 35
    found = json.loads((tmp_path / "found.json").read_text())["results"]
    names = [[name.partition("[")[0] for name in found[x]] for x in (OK, FAILED, UNFINISHED)]
    assert names == [["test_quick"], ["test_wrong"], ["test_hangs"]]
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int((tmp_path / "pid").read_text()))
        psutil.wait_procs([worker], timeout=5)
        assert worker.status() == psutil.STATUS_ZOMBIE


def test_a_step_that_dies_has_failed():
    (news,) = news_of(sys.exit, seconds=60)
    assert news.status == FAILED


def test_with_no_time_nothing_runs_and_the_check_does_not_pass(tmp_path, capsys):
    with pytest.raises(SystemExit, match="True"):
        check.main(["--rehearse", "--minutes", "0", "--out", str(tmp_path)])
    assert re.search(r"op benchmark\W+2 not run", capsys.readouterr().out)


@pytest.mark.sweep
def test_a_rehearsal_without_tvm_passes_and_says_what_did_not_run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tvm'] = None")
    options = ["--rehearse", "--parts", "tests", "--only", "worked_on_paper", "--out", tmp_path]
    printed = run_python(
        "from devtools.gpu_check.__main__ import main; main()",
        *options,
        PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]),
        LFATTN_CACHE_DIR=tmp_path / "empty",
    )
    assert re.search(r"worked on paper\W+1 not run, 1 ok", printed)
    assert "not run: The tvm backend needs TVM" in printed


@pytest.mark.parametrize("arch", [90, "gfx942"])
@pytest.mark.parametrize("name", tune.WORKLOADS)
def test_tuning_prints_source_and_keeps_todays_tiles_unless_clearly_beaten(arch, name):
    workload = tune.WORKLOADS[name]
    field, key = tune.candidates(arch, [workload]), tune.key(arch, workload)
    today = {x.kernel: x.tiles for x in field[:3]}
    assert today == {x: tiles.tiles_for(x, *key) for x in tune.KERNELS}
    last = {x.kernel: x for x in field}
    seconds = dict.fromkeys(field, 1.0) | {last["forward"]: 0.9, last["backward_key"]: 0.99}
    printed = eval(f"{{{tune.entry(arch, workload, seconds)}}}", {"Tiles": tiles.Tiles})
    assert printed == {key: today | {"forward": last["forward"].tiles}}


def test_tuning_times_no_tiles_that_are_wrong(monkeypatch):
    right = tune.Candidate(TINY, "forward", tiles.Tiles(32, 16, 4, 1, 16))
    wrong = right._replace(tiles=right.tiles._replace(tile_m=16))
    passes = tune.race.steps(contenders.ours("triton"), TINY)

    def forward():
        spoiled = tune.launch.tiles_for("forward") == wrong.tiles
        return [x + spoiled for x in passes["forward"]()]

    monkeypatch.setattr(tune.race, "steps", lambda *_: passes | {"forward": forward})
    with gpu_stand_ins(rehearse=True):
        seconds, rejected = tune.time_all([right, wrong], 1, float("inf"))
    assert (list(seconds), rejected) == ([right], [wrong])
