"""From a tile of dot products to scores and dropout.

Where the scale rides in the exp, scores are in base 2: times log2(e). Elsewhere they are natural,
since that factor would overflow a bias such as `finfo.min`.
"""

import math

import triton
import triton.language as tl

from lfattn.core.dropout import MULTIPLIERS
from lfattn.kernels.triton import content_bias
from lfattn.kernels.triton.mainloop import apply_mask

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
FIRST_MULTIPLIER = tl.constexpr(MULTIPLIERS[0])
SECOND_MULTIPLIER = tl.constexpr(MULTIPLIERS[1])


@triton.jit
def product(a, b, acc, config: tl.constexpr):
    return tl.dot(a.to(b.dtype), b, acc, input_precision=config.precision)


@triton.jit
def exp(x, config: tl.constexpr):
    """In the scores' base."""
    return tl.exp2(x) if config.scale_in_exp else tl.exp(x)


@triton.jit
def _tanh(x):
    decay = tl.exp2(tl.abs(x) * -2 * LOG2_E)
    far = (1 - decay) / (1 + decay)
    # The quotient cancels near zero, where the series is exact to rounding.
    y = x * x
    near = x * (1 + y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835)))))
    return tl.where(tl.abs(x) < 0.25, near, tl.where(x < 0, -far, far))


@triton.jit
def bias_column(program, offset):
    reach = program.sizes.bias_reach
    return tl.minimum(tl.maximum(offset, -reach), reach) + reach


@triton.jit
def score(program, dots, i, j, tile, config: tl.constexpr):
    """(scores, factor, slope). The scores are still to be multiplied by the positive `factor`.

    `i` and `j` broadcast against `dots`. `slope` is the softcap's derivative.
    """
    problem = program.problem
    factor, slope = 1.0, 1.0
    if config.scale_in_exp:
        scores, factor = dots, problem.scale * LOG2_E
    elif config.has_softcap:
        # An infinite ratio would make NaN of a dot product of 0.
        ratio = tl.minimum(tl.maximum(problem.scale / problem.softcap, -3e38), 3e38)
        bent = _tanh(dots * ratio.to(tl.float32))
        scores, slope = bent * problem.softcap, 1 - bent * bent
    else:
        scores = dots * problem.scale
    if program.pointers.bias is not None:
        row = program.pointers.bias + program.head.to(tl.int64) * (2 * program.sizes.bias_reach + 1)
        scores += tl.load(row + bias_column(program, j - i)).to(tl.float32)
    if config.has_content:
        scores += content_bias.terms(program, i, j)
    return apply_mask(scores, tile), factor, slope


@triton.jit
def _finish(x):
    x = tl.mul(x, FIRST_MULTIPLIER, sanitize_overflow=False)
    return tl.mul(x ^ (x >> 15), SECOND_MULTIPLIER, sanitize_overflow=False)


@triton.jit
def _mix(x):
    x = _finish(x ^ (x >> 16))
    return x ^ (x >> 16)


@triton.jit
def dropout_keys(program, config: tl.constexpr):
    """With `kept`, the function of `lfattn.core.dropout`."""
    row_key, column_key = 0, 0
    if config.has_dropout:
        seed, n = tl.load(program.pointers.seed), program.sizes
        row_key = _mix(_mix(seed.to(tl.uint32)) ^ (program.batch + n.first_example).to(tl.uint32))
        row_key = _mix(row_key ^ (program.head + n.first_head).to(tl.uint32))
        column_key = _mix(row_key ^ (seed >> 32).to(tl.uint32))
        first_token = n.first_token.to(tl.uint32)
        row_key = tl.add(row_key, first_token, sanitize_overflow=False)
        column_key = tl.add(column_key, first_token, sanitize_overflow=False)
    return row_key, column_key


@triton.jit
def kept(program, keys, i, j):
    row = _mix(tl.add(keys[0], i.to(tl.uint32), sanitize_overflow=False))
    bits = _finish(row ^ _mix(tl.add(keys[1], j.to(tl.uint32), sanitize_overflow=False)))
    threshold = (program.sizes.threshold_high << 16) | program.sizes.threshold_low
    return bits.to(tl.int32, bitcast=True) >= threshold


@triton.jit
def gradients(program, dots, grad_weights, i, j, tile, lse, delta, keys, config: tl.constexpr):
    """(weights after dropout, the scores' gradient, the same before the softcap)."""
    scores, factor, slope = score(program, dots, i, j, tile, config)
    weights = exp(scores * factor - lse, config)
    used = weights
    if config.has_dropout:
        dropout_scale = tl.where(kept(program, keys, i, j), program.problem.dropout_scale, 0.0)
        used, grad_weights = weights * dropout_scale, grad_weights * dropout_scale
    grad_scores = weights * (grad_weights - delta)
    return used, grad_scores, grad_scores * slope
