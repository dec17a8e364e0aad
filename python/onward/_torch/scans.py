"""Recurrences at any length, which PyTorch would capture as one copy for each step.

Each loop is a Scan in a function of the file, and runs along the first axis. ONNX Runtime must
know the rank of a body's results, so they declare it. One of any type gets it from a Reshape.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx.parser
import onnx_ir as ir
from onnxscript import opset20 as op
from torch import Tensor

from onward._torch.primitives import _define, call_of, translated

# ruff: noqa: ANN401

# Of the tokens that one trip takes. With a decay for each channel, a chunk costs memory for each.
CHUNK, CHUNK_BY_CHANNEL = 64, 16
NEVER = -1e30  # Stands for the log of 0, whose gradient would be NaN.


def _function(text: str) -> Callable[..., Any]:
    return call_of(onnx.parser.parse_function(f'<domain: "onward", opset_import: ["": 20]>{text}'))


# ---- The forward algorithm of CTC (Graves et al., 2006), on logs of [batch, states]

_paths = _function("""
CtcPaths (start, emissions, is_frame, skips, never) => (end) {
    end = Scan <num_scan_inputs = 2, body = frame (alpha, emitted, counts) => (next) {
        by_one = Constant <value_ints = [0, 1, 0, -1]> ()
        moved = Pad(alpha, by_one, never)
        moved_twice = Pad(moved, by_one, never)
        skipped = Where(skips, moved_twice, never)
        top = Max(alpha, moved, skipped)
        a = Sub(alpha, top)
        b = Sub(moved, top)
        c = Sub(skipped, top)
        exp_a = Exp(a)
        exp_b = Exp(b)
        exp_c = Exp(c)
        total = Sum(exp_a, exp_b, exp_c)
        log_total = Log(total)
        gain = Add(log_total, emitted)
        reached = Add(top, gain)
        chosen = Where(counts, reached, alpha)
        same = Constant <value_ints = [0, 0]> ()
        next = Reshape(chosen, same)
    }> (start, emissions, is_frame)
}
""")


@translated(
    _define(
        "ctc_paths(Tensor start, Tensor emissions, Tensor is_frame, Tensor skips, Tensor never)"
        " -> Tensor"
    )
)
def _ctc_paths(start: Any, emissions: Any, is_frame: Any, skips: Any, never: Any) -> Any:
    return _paths(start, emissions, is_frame, skips, never)


# ---- Mamba's selective scan (Gu and Dao, 2023), with a state of [batch, channels, size]

_selected = _function("""
SelectiveScan (xs, steps, bs, cs, a, start) => (ys) {
    end, ys = Scan <num_scan_inputs = 4, body = token (state, x, step, b, c)
        => (float[?, ?, ?] next, float[?, ?, 1] y) {
        log_decay = Mul(step, a)
        decay = Exp(log_decay)
        kept = Mul(decay, state)
        added = Mul(x, b)
        next = Add(kept, added)
        read = Mul(next, c)
        last = Constant <value_ints = [2]> ()
        y = ReduceSum(read, last)
    }> (start, xs, steps, bs, cs)
}
""")


@translated(
    _define(
        "selective_scan(Tensor x, Tensor step, Tensor b, Tensor c, Tensor a, Tensor start)"
        " -> Tensor"
    )
)
def _selective_scan(x: Any, step: Any, b: Any, c: Any, a: Any, start: Any) -> Any:
    """The first four are [batch, width, length], and so is the result."""
    sequences = (
        op.Unsqueeze(op.Transpose(part, perm=[2, 0, 1]), [axis])
        for part, axis in ((x, 3), (step, 3), (b, 2), (c, 2))
    )
    return op.Transpose(op.Squeeze(_selected(*sequences, a, start), [3]), perm=[1, 2, 0])


# ---- A mean of the values so far, weighted by exp(key) and a decay, as in RWKV (Peng et al., 2023)
#
# The states are that mean and the log of its weights' sum, so nothing overflows.

_averaged = _function("""
MeanScan (keys, values, log_decay, bonus, zeros, nevers) => (ys) {
    last_mean, last_mass, ys = Scan <num_scan_inputs = 2, body = token (mean, mass, key, value)
        => (float[?, ?] next_mean, float[?, ?] next_mass, float[?, ?] y) {
        gap = Sub(value, mean)
        own = Add(key, bonus)
        own_odds = Sub(own, mass)
        own_share = Sigmoid(own_odds)
        own_pull = Mul(own_share, gap)
        y = Add(mean, own_pull)
        faded = Add(mass, log_decay)
        top = Max(faded, key)
        log_old = Sub(faded, top)
        log_new = Sub(key, top)
        old = Exp(log_old)
        new = Exp(log_new)
        total = Add(old, new)
        share = Div(new, total)
        pull = Mul(share, gap)
        next_mean = Add(mean, pull)
        log_total = Log(total)
        next_mass = Add(top, log_total)
    }> (zeros, nevers, keys, values)
}
""")


@translated(
    _define(
        "mean_scan(Tensor keys, Tensor values, Tensor log_decay, Tensor bonus, Tensor zeros,"
        " Tensor nevers) -> Tensor"
    )
)
def _mean_scan(keys: Any, values: Any, log_decay: Any, bonus: Any, zeros: Any, nevers: Any) -> Any:
    """The first two are [batch, length, channels], and so is the result."""
    sequences = (op.Transpose(x, perm=[1, 0, 2]) for x in (keys, values))
    return op.Transpose(_averaged(*sequences, log_decay, bonus, zeros, nevers), perm=[1, 0, 2])


# ---- Linear attention in chunks (Yang et al., 2024), with a state S[batch, heads, keys, values]
#
# For each token:   S = exp(g) S    v = beta (v - k S), if there is a beta    S += k' v    y = q S

_decayed = _function("""
DecayScan (start, decays, additions) => (befores) {
    end, befores = Scan <num_scan_inputs = 2, body = chunk (state, decay, added)
        => (float[?, ?, ?, ?] next, float[?, ?, ?, ?] before) {
        kept = Mul(decay, state)
        next = Add(kept, added)
        before = Identity(state)
    }> (start, decays, additions)
}
""")

_corrected = _function("""
DeltaScan (start, decays, qs, ks, us, ws, scores) => (ys) {
    end, ys = Scan <
        num_scan_inputs = 6,
        body = chunk (state, decay, q, k, u, w, score)
        => (float[?, ?, ?, ?] next, float[?, ?, ?, ?] y) {
            known = MatMul(w, state)
            v = Sub(u, known)
            from_before = MatMul(q, state)
            from_within = MatMul(score, v)
            y = Add(from_before, from_within)
            kept = Mul(decay, state)
            added = MatMul(k, v)
            next = Add(kept, added)
        }
    > (start, decays, qs, ks, us, ws, scores)
}
""")


def _transposed(x: Any) -> Any:
    return op.Transpose(x, perm=[0, 1, 2, 4, 3])


def _floats(values: Any) -> Any:
    return op.Constant(value=ir.tensor(values.astype(np.float32)))


def _joined(*parts: Any) -> Any:
    return op.Concat(*(op.Constant(value_ints=x) if type(x) is list else x for x in parts), axis=0)


def _inverse(system: Any, size: int) -> Any:
    """Of the identity plus what lies below the diagonal. Each round doubles the blocks that are
    inverted. A series in powers of the matrix would cancel badly where keys are alike."""
    rows, columns = np.indices((size, size))

    def corner(half: int) -> Any:
        is_inside = (rows // half % 2 == 1) & (columns // half == rows // half - 1)
        return op.Mul(system, _floats(is_inside))

    inverse = op.Sub(_floats(rows == columns), corner(1))
    for half in (2**i for i in range(1, size.bit_length() - 1)):
        inverse = op.Sub(inverse, op.MatMul(op.MatMul(inverse, corner(half)), inverse))
    return inverse


def _like_values(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    del q, k
    return v.new_empty(v.shape)


@translated(
    _define(
        "linear_attention(Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta, Tensor start)"
        " -> Tensor",
        _like_values,
    )
)
def _linear_attention(q: Any, k: Any, v: Any, g: Any, beta: Any, start: Any) -> Any:
    """All but `start` are float32 of [batch, length, heads, width]. The width of `beta` is 1, and
    that of `g` is 1 or the keys'. PyTorch never sees the chunks, so it cannot fix their count."""
    is_by_channel, width = g.shape[3] != 1, v.shape[3]
    size = CHUNK_BY_CHANNEL if is_by_channel else CHUNK
    batch, length = op.Shape(v, end=1), op.Shape(v, start=1, end=2)
    count = op.Div(op.Add(length, size - 1), size)
    padded, heads = op.Mul(count, size), v.shape[2]

    def lengthened(x: Any, by: Any) -> Any:
        return op.Pad(x, _joined([0] * 5, by, [0] * 2))

    def in_chunks(x: Any) -> Any:  # [chunks, batch, heads, size, width]
        shape = _joined(batch, count, [size, heads, x.shape[3]])
        whole = lengthened(x, op.Sub(padded, length))
        return op.Transpose(op.Reshape(whole, shape), perm=[1, 0, 3, 2, 4])

    q, k, v, g = map(in_chunks, (q, k, v, g))
    # For each channel of g, what is left at token i of what token j wrote. The logs are summed for
    # each pair, since a difference of running sums would lose the small ones.
    logs = op.Mul(op.Unsqueeze(_transposed(g), [5]), _floats(np.tri(size, k=-1)))
    between = op.Mul(op.Exp(op.CumSum(logs, 4)), _floats(np.tri(size)))
    to_end = _transposed(op.Gather(between, size - 1, axis=4))
    from_start = op.Exp(op.CumSum(g, 3))
    decay = _transposed(op.Slice(from_start, [size - 1], [size], [3]))

    def against_keys(x: Any) -> Any:
        if not is_by_channel:
            return op.Mul(op.MatMul(x, _transposed(k)), op.Squeeze(between, [3]))
        pairs = op.Mul(op.Unsqueeze(_transposed(x), [5]), op.Unsqueeze(_transposed(k), [4]))
        return op.ReduceSum(op.Mul(pairs, between), [3], keepdims=0)

    scores, readers = against_keys(q), op.Mul(q, from_start)
    writers = _transposed(op.Mul(k, to_end))
    if beta is None:
        states = _decayed(start, decay, op.MatMul(writers, v))
        y = op.Add(op.MatMul(readers, states), op.MatMul(scores, v))
    else:
        beta = in_chunks(beta)
        solver = op.Mul(_inverse(op.Mul(against_keys(k), beta), size), _transposed(beta))
        u, w = op.MatMul(solver, v), op.MatMul(solver, op.Mul(k, from_start))
        y = _corrected(start, decay, readers, writers, u, w, scores)
    shape = _joined(batch, padded, [heads, width])
    y = op.Reshape(op.Transpose(y, perm=[1, 0, 3, 2, 4]), shape)
    return lengthened(y, op.Sub(length, padded))
