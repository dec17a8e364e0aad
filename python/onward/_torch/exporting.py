"""Writes a module as an ONNX file that trains as it does."""

import copy
import inspect
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch

from onward._arrays import as_array
from onward._library import Error, Notice
from onward._torch.checking import DrawsNumbers, check
from onward._torch.origin import origin_of
from onward._torch.tracing import Axes, add_to_note, nodes_of, trace

Tensors = dict[str, torch.Tensor]
Axis = tuple[str, int]  # An input's name, and a place in its shape.

MOST_BYTES_IN_ONE_FILE = 2**31 - 2**26  # Protobuf's limit, less room for the graph.


# ---- Calling the module


class _Caller:
    """Calls a module with a flat list of tensors, as the tracer wants."""

    def __init__(self, module: torch.nn.Module, example: object) -> None:
        self.module, self._by_keyword = module, isinstance(example, Mapping)
        if not isinstance(example, Mapping):
            values = example if isinstance(example, list | tuple) else [example]
            example = dict(zip(self._positional_names(len(values)), values, strict=True))
        self._arguments = dict(example)
        self.inputs = {
            name: torch.from_numpy(as_array(value).copy())
            for name, value in example.items()
            if hasattr(value, "__array__") or hasattr(value, "__dlpack__")
        }
        if not self.inputs:
            raise TypeError("example_inputs must be a tensor, or a tuple or a dict with tensors")

    def _positional_names(self, count: int) -> list[str]:
        parameters = inspect.signature(self.module.forward).parameters.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        return [names[i] if i < len(names) else f"input_{i}" for i in range(count)]

    def outputs(self, *tensors: torch.Tensor) -> Tensors:
        given = self._arguments | dict(zip(self.inputs, tensors, strict=True))
        result = self.module(**given) if self._by_keyword else self.module(*given.values())
        if not isinstance(result, Mapping):
            values = result if isinstance(result, list | tuple) else [result]
            found = [x for x in values if isinstance(x, torch.Tensor)]
            names = ["output"] if len(found) == 1 else [f"output_{i}" for i in range(len(found))]
            scalars = [i for i, x in enumerate(found) if x.dim() == 0 and x.is_floating_point()]
            if len(scalars) == 1:
                names[scalars[0]] = "loss"
            result = dict(zip(names, found, strict=True))
        return {name: x for name, x in result.items() if isinstance(x, torch.Tensor)}

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return list(self.outputs(*tensors).values())


@contextmanager
def _keeping_buffers(module: torch.nn.Module) -> Iterator[set[str]]:
    """Undoes all changes to them. The set then holds the names of the floats that had changed."""
    saved = [
        (f"{path}.{name}".lstrip("."), owner, name, buffer, buffer.clone())
        for path, owner in module.named_modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    changed: set[str] = set()
    try:
        yield changed
    finally:
        for whole_name, owner, name, buffer, value in saved:
            if not torch.equal(getattr(owner, name), value):
                changed.update([whole_name] if value.is_floating_point() else [])
                buffer.data.copy_(value)
            setattr(owner, name, buffer)


@contextmanager
def _in_training(module: torch.nn.Module) -> Iterator[None]:
    """In a module that already trains, layers that were set to eval() stay so."""
    modes = {layer: layer.training for layer in module.modules()}
    config = getattr(module, "config", None)
    has_cache = getattr(config, "use_cache", False) is True
    try:
        if not module.training:
            module.train()
        if config is not None and has_cache:
            config.use_cache = False
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        if not modes[module]:
            module.eval()
        for layer, mode in modes.items():
            layer.training = mode
        if config is not None and has_cache:
            config.use_cache = True


# ---- Dynamic axes


def _resized(inputs: Tensors, sizes: Mapping[Axis, int]) -> Tensors:
    inputs = dict(inputs)
    for (name, place), size in sizes.items():
        places = torch.arange(size) % inputs[name].shape[place]
        inputs[name] = inputs[name].index_select(place, places)
    return inputs


def _other_sizes(caller: _Caller, axes: list[Axis], others: dict[Axis, int]) -> dict[Axis, int]:
    """A size for these axes that the module takes too, beside the others'. Or none."""
    size = caller.inputs[axes[0][0]].shape[axes[0][1]]
    for attempt in [size // 2, size - 1] if size > 3 else [size + 1]:
        sizes = dict.fromkeys(axes, attempt)
        try:
            with torch.no_grad(), warnings.catch_warnings(), _keeping_buffers(caller.module):
                warnings.simplefilter("ignore")
                caller(*_resized(caller.inputs, others | sizes).values())
        except Exception:  # Modules refuse a shape in any way that they like.
            continue
        return sizes
    return {}


def _vary(caller: _Caller, axes: list[Axis]) -> dict[Axis, int]:
    """Axes of equal size vary together, but for the first ones, which count examples."""
    groups: dict[tuple[bool, int], list[Axis]] = {}
    for name, place in axes:
        groups.setdefault((place == 0, caller.inputs[name].shape[place]), []).append((name, place))
    sizes: dict[Axis, int] = {}
    for group in groups.values():
        sizes |= _other_sizes(caller, group, sizes)
    return sizes


def _named(inputs: Tensors, axes: list[Axis]) -> Axes:
    first = next(iter(inputs.values()))
    lengths = [x.shape[1] for x in inputs.values() if x.dim() == 2 and not x.is_floating_point()]
    named: dict[str, dict[int, str]] = {}
    for name, place in axes:
        size = inputs[name].shape[place]
        usual = {0: ("batch", first.shape[:1]), 1: ("sequence", lengths[:1])}.get(place, ("", ()))
        named.setdefault(name, {})[place] = usual[0] if size in usual[1] else f"{name}_{place}"
    return named


def _attempts(caller: _Caller, given: Axes | None) -> list[tuple[Axes, dict[Axis, int]]]:
    """The dynamic axes to try in turn, each with the sizes of a second example."""
    if given is not None:
        axes = [(name, place) for name in given for place in given[name]]
        for name, place in axes:
            if name not in caller.inputs or not 0 <= place < caller.inputs[name].dim():
                raise ValueError(f"the inputs {list(caller.inputs)} have no axis {place} of {name}")
        return [(given, _vary(caller, axes))]
    shapes = {name: x.shape for name, x in caller.inputs.items()}
    sizes = _vary(
        caller, [(k, i) for k in shapes for i, size in enumerate(shapes[k]) if size > (i > 0)]
    )
    narrower = [sizes, {axis: size for axis, size in sizes.items() if axis[1] == 0}, {}]
    distinct = [x for i, x in enumerate(narrower) if x not in narrower[:i]]
    return [(_named(caller.inputs, list(x)), x) for x in distinct]


# ---- The graph


def _state_of(module: torch.nn.Module) -> tuple[Tensors, dict[str, str]]:
    """Each tensor under its first name, and that name for each further one."""
    first_names: dict[int, str] = {}
    state, ties = {}, {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if tensor.device.type != "cpu" or tensor.dtype == torch.bfloat16:
            raise Error(f"{name!r} is {tensor.dtype} on {tensor.device}; export .cpu().float()")
        if first_names.setdefault(id(tensor), name) == name:
            state[name] = tensor
        else:
            ties[name] = first_names[id(tensor)]
    return state, ties


def _checked_graph(caller: _Caller, axes: Axes, sizes: dict[Axis, int]) -> onnx.ModelProto:
    module, inputs = caller.module, caller.inputs
    with _keeping_buffers(module) as changed:
        with torch.no_grad():
            names = list(caller.outputs(*inputs.values()))
        if not names:
            raise TypeError("the module must return a tensor, or a tuple or a dict with tensors")
        graph = trace(caller, inputs, names, axes, module)
    for example in [inputs, _resized(inputs, sizes)] if sizes else [inputs]:
        try:
            with _keeping_buffers(module):
                tensors = example | _state_of(module)[0]
                check(graph, lambda x=example: caller(*x.values()), tensors)  # type: ignore[misc]
        except DrawsNumbers as error:
            warnings.warn(f"the export is not checked: {error}", Notice, stacklevel=4)
            break
    norms = [node for node in nodes_of(graph.graph) if node.op_type == "BatchNormalization"]
    stale = sorted(changed - {name for node in norms for name in node.input[3:]})
    if stale:
        message = f"the module updates {', '.join(stale)}; training the export will not"
        warnings.warn(message, Notice, stacklevel=4)
    return graph


def _widest_graph(caller: _Caller, given: Axes | None) -> onnx.ModelProto:
    failures: list[Exception] = []
    for axes, sizes in _attempts(caller, given):
        try:
            graph = _checked_graph(caller, axes, sizes)
        except (Error, torch.onnx.OnnxExporterError) as error:
            failures.append(error)
            continue
        if failures:
            kept = "only the first axes are" if axes else "no axis is"
            reason = str(failures[-1]).splitlines()[0]
            warnings.warn(f"{kept} dynamic, as otherwise {reason}", Notice, stacklevel=4)
        return graph
    if isinstance(failures[-1], Error):
        raise failures[-1]
    raise Error(f"PyTorch cannot export the module: {failures[-1]}") from failures[-1]


def _add_weights(model: onnx.ModelProto, module: torch.nn.Module) -> None:
    state, ties = _state_of(module)
    state = {value.name: state[value.name] for value in model.graph.input if value.name in state}
    inputs = [copy.deepcopy(value) for value in model.graph.input if value.name not in state]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    for name, tensor in state.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(tensor), name))
    parameters = {name for name, x in state.items() if isinstance(x, torch.nn.Parameter)}
    add_to_note(
        model,
        buffers=[name for name in state if name not in parameters],
        frozen=[name for name in state if name in parameters and not state[name].requires_grad],
        ties={name: first for name, first in ties.items() if first in state},
    )


def _save(model: onnx.ModelProto, path: Path, size: int) -> None:
    """By renaming, since a trainer may hold the old file open."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".onward-") as folder:
        draft, data = Path(folder, path.name), Path(folder, f"{path.name}.data")
        is_large = size > MOST_BYTES_IN_ONE_FILE
        onnx.save(model, draft, "protobuf", save_as_external_data=is_large, location=data.name)
        if is_large:
            data.replace(path.with_name(data.name))
        draft.replace(path)


def export_module(
    module: torch.nn.Module, example: object, path: Path, axes: Axes | None, new_names: list[str]
) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"the model must be a module or a name, not {type(module).__name__}")
    size = sum(x.nbytes for x in _state_of(module)[0].values())
    with _in_training(module), torch.compiler.set_stance("force_eager"):
        for name, layer in module.named_modules():
            is_running = layer.training and getattr(layer, "track_running_stats", False)
            if is_running and layer.momentum is None:
                raise Error(f"ONNX cannot say the momentum of None that {name!r} has; set one")
        graph = _widest_graph(_Caller(module, example), axes)
    _add_weights(graph, module)
    add_to_note(graph, **origin_of(module, new_names))
    _save(graph, path.resolve(), size)
