"""Does a sharded sequence give the results of one process, under the shared property tests?"""

import dataclasses
import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

from benchmarks import distributed
from benchmarks.workload import Workload
from compile_tests.support.ranks import on_ranks, own_part
from compile_tests.support.strategies import ALL_DTYPES, cases
from lfattn import ContentBias, sliding_window
from lfattn.core.call import Masks
from lfattn.ops.sharding import crossing, sequence
from lfattn.tools import selftest
from lfattn.tools.selftest import Case, Sample

BATCH, HEADS, SEQUENCE, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()
EVERYTHING = Case(
    length=41,
    window=(5, 3),
    group=2,
    dilation=(1, 2, 2, 7),
    padding_share=0.1,
    hidden_share=0.1,
    global_share=0.08,
    document_share=0.04,
    global_qkv=True,
    bias_reach=9,
    softcap=5.0,
    dropout_p=0.3,
    through_lse=True,
)
CORNERS = [
    EVERYTHING,
    dataclasses.replace(EVERYTHING, content_columns=5, causal=True),
    dataclasses.replace(EVERYTHING, dilation=(1,), block=4),  # slices begin inside blocks
    dataclasses.replace(EVERYTHING, window=(41, 41), dilation=(1,), global_qkv=False),
    dataclasses.replace(EVERYTHING, global_share=1.0),
    dataclasses.replace(EVERYTHING, length=1, global_share=1.0),  # the other slices are empty
    dataclasses.replace(EVERYTHING, length=0),
    dataclasses.replace(EVERYTHING, batch=1, window=(0, 0), dtype=torch.bfloat16),
]


# Each kernel takes seconds to load, so the fused one serves these dtypes without a ContentBias.
FUSED = (torch.float32, torch.bfloat16)
DRAWN = []


@pytest.mark.sweep
def test_two_three_and_four_processes_give_the_results_of_one():
    on_ranks((2, 3, 4), run_cases)


def before_fork():
    importlib.import_module("compile_tests.conftest")  # for Hypothesis's profile

    @settings(max_examples=settings().max_examples * 2 // 5, phases=[Phase.generate])
    @given(cases(ALL_DTYPES, content=True))
    def draw(case):
        DRAWN.append(case)

    draw()
    for dtype in FUSED:
        Sample(dataclasses.replace(EVERYTHING, dtype=dtype)).run("tvm")


def attend_in_slices(mesh, placements, distributed_masks):
    """A `sliding_window` that takes and returns whole tensors, but works on DTensors."""

    def spread(x, where=placements):
        return own_part(x, mesh, where)

    def attend(query, key, value, window, *, global_qkv, bias, **options):
        if isinstance(bias, ContentBias):
            bias = bias._replace(by_query=spread(bias.by_query), by_key=spread(bias.by_key))
        elif bias is not None:
            bias = spread(bias, [WHOLE] * mesh.ndim)
        like_tokens = [{SEQUENCE: Shard(1), BATCH: BATCH}.get(x, WHOLE) for x in placements]
        for name in Masks._fields if distributed_masks else ():
            if options[name] is not None:
                options[name] = spread(options[name], like_tokens)
        results = sliding_window(
            *map(spread, (query, key, value)),
            window,
            global_qkv=global_qkv and [spread(x) for x in global_qkv],
            bias=bias,
            **options,
        )
        assert all(x.placements.index(SEQUENCE) == placements.index(SEQUENCE) for x in results)
        return [x.full_tensor() for x in results]

    return attend


def run(case, backend, mesh, placements):
    sample = Sample(case)
    attend = attend_in_slices(mesh, placements, distributed_masks=case.seed % 2)
    with mock.patch.object(selftest, "sliding_window", attend):
        return sample, sample.run(backend)


def run_cases():
    size = dist.get_world_size()
    line = init_device_mesh("cpu", (size,))
    layouts = [(line, [SEQUENCE])]
    if size == 4:
        square = init_device_mesh("cpu", (2, 2))
        others = [BATCH, SEQUENCE], [SEQUENCE, HEADS], [WHOLE, SEQUENCE], [SEQUENCE, SEQUENCE]
        layouts = [x for other in others for x in (*layouts, (square, other))]
    # So that short slices also have several chunks, and those several tiles.
    with mock.patch.object(sequence, "SHORTEST_CHUNK", 45):
        with mock.patch.multiple(crossing, ROWS=32, SCORES=32 * 40):
            for at, case in enumerate(CORNERS + DRAWN[size - 2 :: 3]):
                fused = case.dtype in FUSED and case.content_columns is None
                backend = "tvm" if fused else ("chunks", "dense")[(at + size) % 2]
                sample, found = run(case, backend, *layouts[at % len(layouts)])
                if at % size == dist.get_rank():
                    selftest.compare(sample, found)

    first, second = (run(EVERYTHING, "tvm", line, [SEQUENCE])[1] for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    if size == 4:
        counts_are_within_bounds()


def counts_are_within_bounds():
    short, long = (distributed.count(Workload(heads=2, length=x)) for x in (4096, 65536))
    edge = 256 * 2 * 2 * 64 * 4  # the keys and values that one neighbour needs
    for name, trips in (("forward", 1), ("training", 3)):
        # gloo's own headers vary a little with timing.
        assert long["sent"][name] == pytest.approx(short["sent"][name], abs=2000)
        assert 2 * edge * trips < max(long["sent"][name]) < 0.05 * min(long["sent"]["all-gather"])
        if dist.get_rank() == 0:
            share = long["peak of one process"][name] / 4
            assert 0.9 * share < max(long["peak"][name]) < 1.2 * share
