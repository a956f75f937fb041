"""The fused CPU kernels.

`passes` is the host's side, which needs no compiler. `forward`, `backward` and `banded_product`
generate their code.
"""
