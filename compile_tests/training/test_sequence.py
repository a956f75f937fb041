"""Does a sharded sequence give the results of one process, under the shared property tests?"""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from compile_tests.support.ranks import on_ranks, own_part
from compile_tests.support.strategies import ALL_DTYPES, cases
from lfattn import selftest, sliding_window
from lfattn.selftest import Case, Sample
from lfattn.sharding import crossing, sequence

BATCH, HEADS, SEQUENCE, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()
EVERYTHING = Case(
    length=41,
    window=(5, 3),
    group=2,
    dilation=(1, 2, 2, 7),
    padding_share=0.1,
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


@pytest.mark.parametrize("count", [2, 3, 4])
def test_processes_give_the_results_of_one(count):
    on_ranks(count, run_cases, settings().max_examples // 5)


def attend_in_slices(mesh, placements, distributed_masks):
    """A `sliding_window` that takes and returns whole tensors, but works on DTensors."""

    def spread(x, where=placements):
        return own_part(x, mesh, where)

    def attend(query, key, value, window, *, global_qkv, bias, **options):
        if isinstance(bias, selftest.ContentBias):
            bias = bias._replace(by_query=spread(bias.by_query), by_key=spread(bias.by_key))
        elif bias is not None:
            bias = spread(bias, [WHOLE] * mesh.ndim)
        like_tokens = [{SEQUENCE: Shard(1), BATCH: BATCH}.get(x, WHOLE) for x in placements]
        for name in selftest.Masks._fields if distributed_masks else ():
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


def drawn_cases(count):
    drawn = []

    @settings(max_examples=count, phases=[Phase.generate], database=None, derandomize=True)
    @given(cases(ALL_DTYPES, content=True))
    def draw(case):
        drawn.append(case)

    shared = [drawn]
    if dist.get_rank() == 0:
        draw()
    dist.broadcast_object_list(shared)
    return shared[0]


def run_cases(examples):
    size = dist.get_world_size()
    line = init_device_mesh("cpu", (size,))
    layouts = [(line, [SEQUENCE])]
    if size == 4:
        square = init_device_mesh("cpu", (2, 2))
        layouts += [(square, x) for x in ([BATCH, SEQUENCE], [SEQUENCE, HEADS], [WHOLE, SEQUENCE])]
    for at, case in enumerate(CORNERS + drawn_cases(int(examples) * 3)[size - 2 :: 3]):
        backend = ("auto", "chunks", "auto", "dense", "auto")[at % 5]
        sample, found = run(case, backend, *layouts[at % len(layouts)])
        if at % size == dist.get_rank():
            selftest.compare(sample, found)
