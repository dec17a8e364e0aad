"""Writes a module as an ONNX file that trains and evaluates as it does."""

import tempfile
from pathlib import Path

import onnx
import torch

from onward._arrays import as_array
from onward._torch import graphs
from onward._torch.axes import AxisNames
from onward._torch.building import Builder
from onward._torch.calling import Caller
from onward._torch.modes import set_mode
from onward._torch.origin import origin_of
from onward._torch.refusals import Refusal
from onward.torch import Module

MOST_BYTES_IN_ONE_FILE = 2**31 - 2**26  # Protobuf's limit, less room for the graph.


def _refuse_cumulative_averages(module: torch.nn.Module) -> None:
    for name, layer in module.named_modules():
        is_running = layer.training or not module.training
        if is_running and getattr(layer, "track_running_stats", False) and layer.momentum is None:
            raise Refusal("a momentum of None", f"the layer {name!r}", "Give it a momentum.")


def _undefaulted(caller: Caller) -> list[str]:
    """Where the data lacks these inputs, Onward makes them, which is right only if the module
    would make the same."""

    def is_assumed(name: str, made: torch.Tensor) -> bool:
        ours, its = (caller.attempt(caller.inputs | {name: x}, trains=False) for x in (made, None))
        return not its or all(
            k in ours and torch.allclose(x, ours[k], 1e-4) for k, x in its.items()
        )

    zeros = {k: torch.zeros_like(x) for k, x in caller.inputs.items() if x.dim() == 2}
    made = {
        name: zeros[name] + step * torch.arange(zeros[name].shape[1], dtype=zeros[name].dtype)
        for name, step in (("token_type_ids", 0), ("position_ids", 1))
        if name in zeros
    }
    return [name for name, x in made.items() if not is_assumed(name, x)]


def _add_weights(model: onnx.ModelProto, caller: Caller) -> None:
    state, first_names = caller.state()
    read = {value.name for value in model.graph.input}
    state = {name: x for name, x in state.items() if name in read}
    for place in reversed(range(len(model.graph.input))):
        if model.graph.input[place].name in state:
            del model.graph.input[place]
    for name, tensor in state.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(tensor), name))
    parameters = {name for name, x in state.items() if isinstance(x, torch.nn.Parameter)}
    graphs.add_to_note(
        model,
        buffers=[name for name in state if name not in parameters],
        frozen=[name for name in state if name in parameters and not state[name].requires_grad],
        ties={
            name: first for name, first in first_names.items() if first in state and name != first
        },
    )


def _save(model: onnx.ModelProto, path: Path) -> None:
    """By renaming, since a trainer may hold the old file open."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".onward-") as folder:
        draft, data = Path(folder, path.name), Path(folder, f"{path.name}.data")
        is_large = sum(len(x.raw_data) for x in model.graph.initializer) > MOST_BYTES_IN_ONE_FILE
        onnx.save(model, draft, "protobuf", save_as_external_data=is_large, location=data.name)
        if is_large:
            data.replace(path.with_name(data.name))
        draft.replace(path)


def export_module(
    module: torch.nn.Module,
    example: object,
    path: Path,
    axes: AxisNames | None,
    new_names: list[str],
) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"the model must be a module or a name, not {type(module).__name__}")
    module = module._original if isinstance(module, Module) else module
    _refuse_cumulative_averages(module)
    caller = Caller(module, example)
    with torch.compiler.set_stance("force_eager"):
        builder = Builder(caller, axes)
        model = set_mode(builder.build(), trains=False, drops=False)
        graphs.add_to_note(model, undefaulted=_undefaulted(caller), **origin_of(module, new_names))
    builder.tell("writing the file")
    graphs.prune(model.graph, caller.inputs)
    for node in graphs.nodes_of(model.graph):
        node.ClearField("doc_string")
    _add_weights(model, caller)
    _save(model, path.resolve())
