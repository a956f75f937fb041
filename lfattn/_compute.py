from lfattn.call import Call, Result
from lfattn.functional import sliding_window
from lfattn.op import forward_op


def compute(call: Call) -> Result:
    p = call.pattern
    if call.dropout is None:
        return Result(
            *sliding_window(
                *call.qkv,
                (p.left, p.right),
                dilation=p.dilation,
                causal=p.causal,
                block=p.block,
                **call.masks._asdict(),
                global_qkv=call.global_qkv,
                bias=call.content or call.bias,
                scale=call.scale,
                softcap=call.softcap,
                return_lse=True,
            )
        )
    return Result(
        *forward_op(
            *call.qkv,
            *p,
            *call.masks,
            *(call.global_qkv or (None,) * 3),
            call.bias,
            call.scale,
            call.softcap,
            call.dropout.p,
            call.dropout.seed,
            *(call.content or ()),
        )
    )
