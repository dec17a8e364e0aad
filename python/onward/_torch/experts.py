"""Mixtures of experts, as one operator whose shapes do not depend on the routing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx.parser
import torch

IMPLEMENTATION = "onward"

# Onward has kernels for this node, and other runtimes follow the body. It sorts the rows by expert
# and multiplies once for each expert that has any. The empty product that begins the list of
# results gives it a type, and a shape where there are no rows.
GROUPED_LINEAR = onnx.parser.parse_function("""
<domain: "onward", opset_import: ["" : 20]>
GroupedLinear (x, weight, ids) => (y) {
    row_count = Shape(ids)
    sorted_ids, order = TopK <largest = 0> (ids, row_count)
    sorted_order, places = TopK <largest = 0> (order, row_count)
    experts, firsts, inverse, counts = Unique <sorted = 1> (ids)
    zero = Constant <value_int = 0> ()
    zeros = Constant <value_ints = [0]> ()
    ones = Constant <value_ints = [1]> ()
    ends = CumSum(counts, zero)
    starts = Sub(ends, counts)
    no_rows = Slice(x, zeros, zeros)
    no_weights = Slice(weight, zeros, zeros)
    no_matrices = Transpose <perm = [0, 2, 1]> (no_weights)
    no_vectors = Unsqueeze(no_rows, ones)
    no_products = MatMul(no_vectors, no_matrices)
    no_results = Squeeze(no_products, ones)
    initial = SequenceConstruct(no_results)
    trips = Size(experts)
    results = Loop(trips, "", initial) <
        body = one_expert (int64 trip, bool goes_on, earlier) => (bool still_goes_on, so_far) {
            at = Unsqueeze(trip, zeros)
            start = Gather(starts, at)
            end = Gather(ends, at)
            chosen = Slice(order, start, end)
            rows = Gather(x, chosen)
            expert = Gather(experts, trip)
            matrix = Gather(weight, expert)
            product = Gemm <transB = 1> (rows, matrix)
            so_far = SequenceInsert(earlier, product)
            still_goes_on = Identity(goes_on)
        }
    >
    sorted_y = ConcatFromSequence <axis = 0> (results)
    y = Gather(sorted_y, places)
}
""")


@torch.library.custom_op("onward::grouped_linear", mutates_args=())
def grouped_linear(x: torch.Tensor, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Row r of the result is `weight[ids[r]] @ x[r]`, for a weight of [experts, out, in]."""
    y = x.new_empty(x.shape[0], weight.shape[1])
    for expert in ids.unique().tolist():
        chosen = ids == expert
        y[chosen] = (x[chosen] @ weight[expert].T).to(y.dtype)
    return y


@grouped_linear.register_fake
def _shape_of_result(x: torch.Tensor, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    del ids
    return x.new_empty(x.shape[0], weight.shape[1])


def _keep_inputs(ctx: Any, inputs: tuple[torch.Tensor, ...], output: object) -> None:  # noqa: ANN401
    del output
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:  # noqa: ANN401
    x, weight, ids = ctx.saved_tensors
    dweight = torch.zeros_like(weight)
    for expert in ids.unique().tolist():
        chosen = ids == expert
        dweight[expert] += dy[chosen].T @ x[chosen]
    return grouped_linear(dy, weight.mT, ids), dweight, None


grouped_linear.register_autograd(_backward, setup_context=_keep_inputs)


def _project(experts: Any, name: str, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
    weight = getattr(experts, name)
    y = grouped_linear(x.to(weight.dtype), weight.mT if experts.is_transposed else weight, ids)
    if experts.has_bias:
        return y + torch.nn.functional.embedding(ids, getattr(experts, f"{name}_bias"))
    return y


def _forward(
    experts: Any,  # noqa: ANN401
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """Each token has a row for each of its experts. The names are transformers' own."""
    tokens, top_k = top_k_index.shape
    ids = top_k_index.flatten().long()
    rows = hidden_states.unsqueeze(1).expand(-1, top_k, -1).flatten(0, 1)
    if experts.has_gate:
        rows = experts._apply_gate(_project(experts, "gate_up_proj", rows, ids))
    else:
        rows = experts.act_fn(_project(experts, "up_proj", rows, ids))
    rows = _project(experts, "down_proj", rows, ids)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids)
    weighted = rows.unflatten(0, (tokens, top_k)) * top_k_weights.unsqueeze(-1)
    return weighted.sum(1).to(hidden_states.dtype)


def _has_experts_interface(module: torch.nn.Module) -> bool:
    """transformers marks these classes only by what their constructor sets."""
    return {"config", "has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


@contextmanager
def routed_experts(module: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, the experts of transformers in `module` compute with `grouped_linear`."""
    # The public setter would also overwrite the choices of nested configurations.
    setting = "_experts_implementation_internal"
    with ExitStack() as undoing:
        for experts in filter(_has_experts_interface, module.modules()):
            from transformers.integrations.moe import ExpertsInterface

            ExpertsInterface.register(IMPLEMENTATION, _forward)
            undoing.callback(setattr, experts.config, setting, getattr(experts.config, setting))
            setattr(experts.config, setting, IMPLEMENTATION)
        yield
