"""Do `make gpu-check` and `make gpu-tune` draw the right conclusions?"""

import sys

import pytest

from benchmarks import contenders, gpu, gpu_models, timing
from benchmarks.workload import Workload
from compile_tests.gpu import sanitizer, tune
from compile_tests.support.rehearsal import gpu_stand_ins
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
    outcomes = sanitizer.run(str(tool), "rehearsal", 60)
    assert [name for name, clean in outcomes.items() if not clean] == ["racecheck of tvm"]


@pytest.mark.parametrize("arch", [90, "gfx942"])
def test_tuning_prints_source_and_keeps_todays_tiles_unless_clearly_beaten(arch):
    field = tune.candidates(arch)
    today = {x.kernel: x.tiles for x in field[:3]}
    assert today == {x: tiles.tiles_for(x, arch, 2, 64) for x in tune.KERNELS}
    last = {x.kernel: x for x in field}
    seconds = dict.fromkeys(field, 1.0) | {last["forward"]: 0.9, last["backward_key"]: 0.99}
    printed = eval(f"{{{tune.entry(arch, seconds)}}}", {"Tiles": tiles.Tiles})
    assert printed == {arch: today | {"forward": last["forward"].tiles}}


def test_tuning_times_no_tiles_that_are_wrong(monkeypatch):
    right = tune.Candidate("forward", tiles.Tiles(32, 16, 4, 1, 16))
    wrong = right._replace(tiles=right.tiles._replace(tile_m=16))
    steps = tune.race.steps(contenders.ours("triton"), TINY)

    def forward():
        spoiled = tune.launch.tiles_for("forward") == wrong.tiles
        return [x + spoiled for x in steps["forward"]()]

    monkeypatch.setattr(tune.race, "steps", lambda *_: steps | {"forward": forward})
    with gpu_stand_ins(rehearse=True):
        seconds, rejected = tune.time_all([right, wrong], 90, TINY, 1, float("inf"))
    assert (list(seconds), rejected) == ([right], [wrong])
