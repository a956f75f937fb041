"""cuDNN's windowed attention, which torch doesn't expose. Needs `nvidia-cudnn-frontend`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import Attention, Workload

Run = Callable[..., list[Tensor]]


def build(w: Workload) -> Attention:
    if w.globals or w.dilation > 1 or w.block > 1 or w.dtype == "float32" or w.device != "cuda":
        raise NotImplementedError("needs a GPU, half precision and a plain band")
    import cudnn

    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    run_forward, run_backward = _graphs(w, handle)

    class Band(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *qkv: Tensor) -> Tensor:
            out, lse = run_forward(*qkv)
            ctx.save_for_backward(*qkv, out, lse)
            return out

        @staticmethod
        def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
            return tuple(run_backward(*ctx.saved_tensors, grad_out))

    return Band.apply


def _graphs(w: Workload, handle: Any) -> tuple[Run, Run]:
    heads = w.tensors()[0].detach()  # all per-token tensors have this layout
    lse = heads.new_empty(w.batch, w.heads, w.length, 1, dtype=torch.float32)
    options = {
        "attn_scale": w.size**-0.5,
        "diagonal_band_left_bound": w.window // 2 + 1,  # this side counts the diagonal
        "diagonal_band_right_bound": w.window // 2,
    }

    def forward(graph: Any, q: Any, k: Any, v: Any) -> Any:
        return graph.sdpa(q=q, k=k, v=v, generate_stats=True, **options)

    def backward(graph: Any, q: Any, k: Any, v: Any, out: Any, stats: Any, grad: Any) -> Any:
        return graph.sdpa_backward(q=q, k=k, v=v, o=out, dO=grad, stats=stats, **options)

    return (
        _planned(forward, handle, [heads] * 3, [heads, lse]),
        _planned(backward, handle, [*[heads] * 4, lse, heads], [heads] * 3),
    )


def _planned(
    define: Callable[..., Any], handle: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Run:
    """A function between tensors laid out like these. It plans at its first call."""
    import cudnn

    types = {
        torch.float32: cudnn.data_type.FLOAT,
        torch.float16: cudnn.data_type.HALF,
        torch.bfloat16: cudnn.data_type.BFLOAT16,
    }
    graph = cudnn.pygraph(
        io_data_type=types[inputs[0].dtype],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=handle,
    )
    given = [
        graph.tensor(dim=list(x.shape), stride=list(x.stride()), data_type=types[x.dtype])
        for x in inputs
    ]
    made = define(graph, *given)
    for node, x in zip(made, outputs, strict=True):
        node.set_output(True).set_dim(list(x.shape)).set_stride(list(x.stride()))
        node.set_data_type(types[x.dtype])
    workspace = None

    def run(*tensors: Tensor) -> list[Tensor]:
        nonlocal workspace
        if workspace is None:  # so that a backward that cuDNN lacks doesn't cost us its forward
            graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            workspace = tensors[0].new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)
        results = [torch.empty_like(x) for x in outputs]
        data = [*(x.detach() for x in tensors), *results]
        graph.execute(dict(zip([*given, *made], data, strict=True)), workspace, handle=handle)
        return results

    return run
