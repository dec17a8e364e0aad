"""Which axes of a graph are dynamic, what they are called, and which sizes it is right for."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
import sympy
import torch

from onward._torch import graphs
from onward._torch.capture import Axis
from onward._torch.guards import Guard, requirements, symbol, symbol_of

Tensors = dict[str, torch.Tensor]
AxisNames = Mapping[str, Mapping[int, str]]


def resized(inputs: Tensors, sizes: Mapping[Axis, int]) -> Tensors:
    inputs = dict(inputs)
    for (name, place), size in sizes.items():
        places = torch.arange(size) % inputs[name].shape[place]
        inputs[name] = inputs[name].index_select(place, places)
    return inputs


def other_sizes(size: int) -> list[int]:
    return [x for x in (size // 2, size - 1, size + 1, 2 * size) if x > 1]


class Shapes:
    """The shapes that a graph takes."""

    def __init__(
        self,
        inputs: Tensors,
        axes: Sequence[Axis],
        guards: Iterable[Guard],
        given: AxisNames | None,
    ) -> None:
        self._inputs, guards = inputs, list(guards)
        self._sizes = {axis: inputs[axis[0]].shape[axis[1]] for axis in axes}
        fixing = {sympy.Eq(symbol_of(axis), size): axis for axis, size in self._sizes.items()}
        self.fixed = [
            axis for holds, axis in fixing.items() if any(x.holds == holds for x in guards)
        ]
        dynamic = [axis for axis in axes if axis not in self.fixed]
        self.names = (
            {(name, i): given[name][i] for name, i in dynamic}
            if given is not None
            else self._named(dynamic, guards)
        )
        values = {symbol_of(axis): sympy.Integer(self._sizes[axis]) for axis in self.fixed}
        values |= {symbol_of(axis): symbol(name) for axis, name in self.names.items()}
        left = {sympy.sympify(x.holds.xreplace(values)): x.where for x in guards}
        guards = [Guard(x, where) for x, where in left.items() if x is not sympy.true]
        self.guards = [guard for guard in guards if not guard.holds_above_one()]

    def _named(self, axes: Sequence[Axis], guards: Sequence[Guard]) -> dict[Axis, str]:
        """Axes of equal size are one if they are first axes, or if a guard relates them. That takes
        more for two axes of one input, such as an image's."""
        groups = {axis: {axis} for axis in axes}
        for a, b in itertools.combinations(axes, 2):
            pair = {symbol_of(a), symbol_of(b)}
            is_related = a[1] == b[1] == 0 or any(
                pair == set(x.holds.args) if a[0] == b[0] else pair <= x.holds.free_symbols
                for x in guards
            )
            if is_related and self._sizes[a] == self._sizes[b] and (a[1] == 0) == (b[1] == 0):
                groups.update(dict.fromkeys(both := groups[a] | groups[b], both))
        names = {axis: str(symbol_of(min(groups[axis], key=axes.index))) for axis in axes}
        tokens = [k for k, x in self._inputs.items() if x.dim() == 2 and not x.is_floating_point()]
        usual = {names.get((name, 1)): "sequence" for name in tokens[:1]}
        usual[names.get((next(iter(self._inputs)), 0))] = "batch"
        return {axis: usual.get(name, name) for axis, name in names.items()}

    def example_sizes(self) -> dict[str, int]:
        return {name: self._sizes[axis] for axis, name in self.names.items()}

    def broken_by(self, sizes: Mapping[str, int]) -> Iterator[Guard]:
        values = {
            symbol(k): sympy.Integer(x) for k, x in (self.example_sizes() | dict(sizes)).items()
        }
        return (guard for guard in self.guards if not guard.holds_for(values))

    def example(self, sizes: Mapping[str, int]) -> Tensors:
        return resized(self._inputs, {x: sizes[k] for x, k in self.names.items() if k in sizes})

    def exclude_one(self, name: str) -> None:
        self.guards.append(Guard(symbol(name) > 1))

    def declare(self, graph: onnx.GraphProto) -> None:
        for value in (value for value in graph.input if value.name in self._inputs):
            for place, size in enumerate(value.type.tensor_type.shape.dim):
                size.dim_value = self._inputs[value.name].shape[place]
                if (value.name, place) in self.names:
                    size.dim_param = self.names[value.name, place]

    def require(self, graph: onnx.GraphProto) -> None:
        """The requirements come first, so that they explain a batch that would fail further on."""
        axes = {symbol(name): axis for axis, name in reversed(self.names.items())}
        graphs.replace_nodes(graph, [*requirements(self.guards, axes), *graph.node])
