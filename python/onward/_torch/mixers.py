"""Stand-ins for the scans of transformers, whose loops in Python would fix the length.

They take transformers' own arguments, and return NotImplemented for a call that involves a cache.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onward._torch.primitives import ops
from onward._torch.scans import NEVER
from onward._torch.stand_ins import StandIns

# ruff: noqa: ANN401


def _selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: object,
) -> Any:
    """The tokens lie along the last axis."""
    if return_last_state:
        return NotImplemented
    x, step = hidden_states.float(), dt if delta_bias is None else dt + delta_bias[:, None]
    step = (functional.softplus(step) if delta_softplus else step).float()
    start = x.new_zeros(x.shape[0], *A.shape)
    y = ops.selective_scan(step * x, step, B.float(), C.float(), A.float(), start)
    y = y if D is None else y + x * D[:, None]
    return (y if z is None else y * functional.silu(z)).to(hidden_states.dtype)


def _weighted_values(
    time_decay: Tensor,
    time_first: Tensor,
    key: Tensor,
    value: Tensor,
    state: object = None,
    return_state: bool = False,
) -> Any:
    if return_state or state is not None:
        return NotImplemented
    k, v, decay, bonus = (x.float() for x in (key, value, time_decay, time_first))
    zeros = k.new_zeros(k.shape[0], k.shape[2])
    return ops.mean_scan(k, v, -decay.exp(), bonus, zeros, zeros + NEVER).to(key.dtype), None


def _attended(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> Tensor:
    """A head of the queries and keys may serve several of the values."""
    batch, _, heads, width = v.shape
    if (repeats := heads // k.shape[2]) > 1:
        q, k = (x.unsqueeze(3).expand(-1, -1, -1, repeats, -1).flatten(2, 3) for x in (q, k))
    return ops.linear_attention(q, k, v, g, beta, v.new_zeros(batch, heads, k.shape[3], width))


def _chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0, torch.inf),
    return_final_states: bool = False,
    **_: object,
) -> Any:
    if return_final_states or initial_states is not None:
        return NotImplemented
    x, step = hidden_states.float(), dt if dt_bias is None else dt + dt_bias
    step = (functional.softplus(step) if dt_softplus else step).clamp(*dt_limit).float()
    y = _attended(C.float(), B.float(), x * step[..., None], (A.float() * step)[..., None], None)
    return y if D is None else y + D[..., None] * x


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> Any:
    if output_final_state or initial_state is not None:
        return NotImplemented
    q, k, v, g, beta = (x.float() for x in (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x * ((x * x).sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
    g = g if g.dim() == k.dim() else g[..., None]
    return _attended(q * q.shape[3] ** -0.5, k, v, g, beta[..., None]).to(query.dtype), None


SCANS: StandIns = {
    "mamba_selective_scan": _selective_scan,
    "mamba2_chunk_scan": _chunk_scan,
    "rwkv_linear_attention": _weighted_values,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
}
