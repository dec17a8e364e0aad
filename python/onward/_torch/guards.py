"""The conditions on sizes under which a captured program is the module.

torch.export notes a guard wherever the code looks at a size. Those that matter become requirements
in the file, so a batch for which the module would do something else is refused.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import sympy
import torch
from onnx import helper
from torch.export import ExportedProgram
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from onward._torch import graphs
from onward._torch.capture import Axis
from onward._torch.refusals import Refusal, line_among

MOST_CHARACTERS = 80  # Of a condition that is still worth reading.
_ABOUT_STRIDES = {("!=", 0), ("!=", 1), (">=", 0), (">", 0), (">=", 1), (">", 1), (">=", 2)}


@dataclass(frozen=True)
class Guard:
    holds: sympy.Basic
    where: str = ""

    def __str__(self) -> str:
        x = self._as_limit()
        text = f"{x.lhs} {x.rel_op} {x.rhs}" if x.is_Relational else str(x)
        if len(text) > MOST_CHARACTERS:
            names = " and ".join(sorted(map(str, x.free_symbols)))
            text = f"a test of {names} comes out as for the example"
        return f"{text} ({self.where.partition(': ')[0]})" if self.where else text

    def holds_for(self, sizes: Mapping[sympy.Symbol, sympy.Integer]) -> bool:
        try:
            return bool(self.holds.xreplace(sizes) == sympy.true)
        except ZeroDivisionError:  # A size that is too small for the module divides by 0.
            return False

    def _as_limit(self) -> sympy.Basic:
        """PyTorch takes many terms to say that a sequence has no more tokens than a table."""
        for most in self.holds.atoms(sympy.Integer) if self.holds.has(Min) else ():
            for size in self.holds.free_symbols:
                outcomes = [self.holds_for({size: x}) for x in (most // 2, most, most + 1)]
                if outcomes == [True, True, False]:
                    return size <= most
        return self.holds

    def holds_above_one(self) -> bool:
        """The check tries a size of 1, which a guard would exclude in nearly every model."""
        sizes = dict.fromkeys(self.holds.free_symbols, ValueRanges(2, int_oo))
        holds = self.holds
        if isinstance(holds, sympy.Ne) and (holds.lhs - holds.rhs).is_polynomial():
            holds = sympy.Ne(sympy.factor(holds.lhs - holds.rhs), 0)  # As in a * b != b.
        return bool(bound_sympy(holds, sizes).lower == sympy.true)


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


def symbol_of(axis: Axis) -> sympy.Symbol:
    return symbol("{}_{}".format(*axis))


def _is_about_strides(holds: sympy.Basic) -> bool:
    """PyTorch's operators ask whether a size is 0 or 1 to lay out their results, whose strides
    are products of Max(1, size)."""
    if isinstance(holds, sympy.Or | sympy.And):
        return (any if isinstance(holds, sympy.Or) else all)(map(_is_about_strides, holds.args))
    if not holds.is_Relational:
        return False
    holds = holds.reversed if holds.lhs.is_number else holds
    has_stride = any(sympy.S.One in x.args for x in holds.atoms(Max))
    return has_stride or (holds.rel_op, holds.rhs) in _ABOUT_STRIDES


def guards_of(program: ExportedProgram, inputs: Sequence[str], axes: Sequence[Axis]) -> list[Guard]:
    """In terms of one symbol for each axis."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    places = dict(zip(inputs, program.graph_signature.user_inputs, strict=True))
    sizes = {(name, i): nodes[places[name]].meta["val"].shape[i] for name, i in axes}
    symbolic = {axis: size.node for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
    values = sizes | {axis: node.expr for axis, node in symbolic.items()}
    guards = [Guard(sympy.Eq(symbol_of(axis), x)) for axis, x in values.items()]
    for environment in {node.shape_env for node in symbolic.values()}:
        for holds, place, *_ in environment.guards:
            where = line_among([(place.framework_loc.filename, place.framework_loc.lineno)])
            if where or not _is_about_strides(holds):
                guards.append(Guard(environment.replace(holds), where))
    ours = {
        x: symbol_of(axis) for axis, x in reversed(values.items()) if isinstance(x, sympy.Symbol)
    }
    return [Guard(x.holds.xreplace(ours), x.where) for x in guards]


# ---- In ONNX, where doubles hold every size exactly

# By the names of SymPy's classes and PyTorch's. Each operator is applied to the last one's result.
_OPERATORS = {
    **{name: [name] for name in ("Add", "Mul", "Pow", "Max", "Min", "And", "Or")},
    "Equality": ["Equal"],
    "Unequality": ["Equal", "Not"],
    "StrictLessThan": ["Less"],
    "LessThan": ["LessOrEqual"],
    "StrictGreaterThan": ["Greater"],
    "GreaterThan": ["GreaterOrEqual"],
    "PowByNatural": ["Pow"],
    "FloatPow": ["Pow"],
    "FloorDiv": ["Div", "Floor"],
    "CleanDiv": ["Div"],
    "IntTrueDiv": ["Div"],
    "FloatTrueDiv": ["Div"],
    "Not": ["", "Not"],
    "ToFloat": [""],
    "FloorToInt": ["", "Floor"],
    "CeilToInt": ["", "Ceil"],
    "RoundToInt": ["", "Round"],
    "OpaqueUnaryFn_sqrt": ["", "Sqrt"],
}


class _Printer:
    def __init__(self, axes: Mapping[sympy.Symbol, Axis]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._axes = axes

    def emit(self, op_type: str, *inputs: str, **attributes: int) -> str:
        name = f"/requirement_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def number(self, value: object, dtype: int) -> str:
        self.nodes.append(graphs.constant(f"/requirement_{len(self.nodes)}", value, dtype))
        return self.nodes[-1].output[0]

    def value_of(self, x: sympy.Basic) -> str:
        """Raises KeyError for a function or a symbol that it does not know."""
        kind = type(x).__name__
        if x.is_Number:
            return self.number(float(x), graphs.DOUBLE)
        if x.is_Symbol:
            name, place = self._axes[x]
            size = self.emit("Gather", self.emit("Shape", name), self.number(place, graphs.INT64))
            return self.emit("Cast", size, to=graphs.DOUBLE)
        parts = [self.value_of(part) for part in x.args]
        if kind in ("Mod", "PythonMod"):
            whole = self.emit("Floor", self.emit("Div", *parts))
            return self.emit("Sub", parts[0], self.emit("Mul", whole, parts[1]))
        if kind == "TruncToInt":
            return self.emit("Cast", self.emit("Cast", *parts, to=graphs.INT64), to=graphs.DOUBLE)
        joiner, *rest = _OPERATORS[kind]
        value = functools.reduce(lambda a, b: self.emit(joiner, a, b), parts)
        return functools.reduce(lambda a, op_type: self.emit(op_type, a), rest, value)


def requirements(
    guards: Sequence[Guard], axes: Mapping[sympy.Symbol, Axis]
) -> list[onnx.NodeProto]:
    printer = _Printer(axes)
    for guard in guards:
        try:
            fails = printer.emit("Not", printer.value_of(guard.holds))
        except KeyError:
            advice = "Pass dynamic_axes without that axis."
            raise Refusal(f"the condition {guard}", guard.where, advice, is_final=False) from None
        index = printer.emit("Cast", fails, to=graphs.INT64)
        printer.emit("Gather", printer.number([0], graphs.INT64), index)
        graphs.marked(printer.nodes[-1], graphs.REQUIRES, str(guard))
    return printer.nodes
