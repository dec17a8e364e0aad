"""Captures PyTorch code with torch.export, as a graph of the operators that have a translation."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onward._library import Error
from onward._torch.ctc import SteeringCtc
from onward._torch.operators import DECOMPOSITIONS, SPELLED_OUT, aten, detach
from onward._torch.recurrent import Recurrences
from onward._torch.refusals import LINE, Refusal, first_line, line_of_caller, line_of_error
from onward._torch.sizes import joined_images, symbolic_lengths
from onward._torch.stand_ins import or_else

# ruff: noqa: ANN401

Axis = tuple[str, int]  # An input's name, and a place in its shape.
Body = Callable[..., Sequence[Tensor]]

OWNER = "owner."  # The names of a captured module's parts begin so.


class _Shell(torch.nn.Module):
    def __init__(self, body: Body, owner: torch.nn.Module | None) -> None:
        super().__init__()
        self.owner, self.__dict__["_body"] = owner, body

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        with SteeringCtc(), symbolic_lengths(self.owner), _Steering():
            return tuple(self._body(*inputs))


def is_below_zero(function: Any, args: Sequence[Any]) -> bool:
    """LayerDrop asks this of a random number even at a rate of 0."""
    return function in (Tensor.lt, Tensor.__lt__) and type(args[1]) in (int, float) and args[1] == 0


class _Steering(TorchFunctionMode):
    """Steers round the calls at which torch.export would stop, or fix a size."""

    def __init__(self) -> None:
        super().__init__()
        self._latest_draw: Tensor | None = None
        self._recurrences = Recurrences()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        line = line_of_caller()
        with fx.traceback.annotate({LINE: line}):
            if (result := joined_images(function, args, line)) is not NotImplemented:
                return result
            return self._steered(function, args, kwargs or {})

    def _steered(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (result := self._recurrences.call(function, args)) is not NotImplemented:
            return result
        if function is functional.cross_entropy and args[0].dim() > 1:
            torch._check(args[0].shape[0] == args[1].shape[0])  # Two masks may have chosen them.
        if function == Tensor.data.__get__:
            return args[0].detach()
        if is_below_zero(function, args) and args[0] is self._latest_draw:
            return False
        result = function(*args, **kwargs)
        if function is torch.rand:
            self._latest_draw = result
        return result


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch prints whole graphs when it fails, and its warnings guess at what the check finds."""
    level = logging.root.manager.disable
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        logging.disable()
        try:
            yield
        finally:
            logging.disable(level)


def _detach_results(block: fx.GraphModule) -> None:
    def detached(node: fx.Node) -> fx.Node:
        result = block.graph.call_function(detach, (node,))
        result.meta.update(node.meta)
        return result

    end = block.graph.output_node()
    with block.graph.inserting_before(end):
        end.args = fx.map_arg(end.args, detached)


def _is_written_to(node: fx.Node) -> bool:
    schemas = [getattr(user.target, "_schema", None) for user in node.users if user.args[0] is node]
    return any(schema and schema.is_mutable for schema in schemas)


def _spell_out(program: ExportedProgram) -> None:
    """The table of decompositions comes too late for these, which may alias or write to inputs."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
                if not node.args[0]:
                    _detach_results(getattr(module, node.args[1].target))
            elif node.target is aten.detach.default and _is_written_to(node):
                node.target = aten.alias.default
            elif node.target is aten.view.default:  # What is spelled out may have other strides.
                node.target = aten.reshape.default
            elif node.target in SPELLED_OUT:
                node.target = or_else(SPELLED_OUT[node.target], node.target)
        module.recompile()


def _export(shell: _Shell, inputs: Mapping[str, Tensor], axes: Sequence[Axis]) -> ExportedProgram:
    shapes = [{i: Dim.AUTO for name, i in axes if name == own} or None for own in inputs]
    # An input that is given twice would be taken for one.
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs.values()]
    with fx.traceback.preserve_node_meta():
        return torch.export.export(shell, (tensors,), dynamic_shapes=(shapes,), strict=False)


def capture(
    body: Body,
    inputs: Mapping[str, Tensor],
    axes: Sequence[Axis],
    owner: torch.nn.Module | None = None,
) -> ExportedProgram:
    """`axes` stay symbolic where the code allows it. Each layer stays in the mode that it is in."""
    try:
        with quietly(), shape_settings.patch(backed_size_oblivious=True):  # A size of 1 may vary.
            program = _export(_Shell(body, owner), inputs, axes)
            _spell_out(program)
            table = {x: f for x, f in SPELLED_OUT.items() if not x._schema.is_mutable}
            for early in (aten.detach, aten.dropout, aten.batch_norm, aten.instance_norm):
                del table[early.default]
            return program.run_decompositions(DECOMPOSITIONS | table)
    except Error:
        raise
    except GuardOnDataDependentSymNode as error:
        advice = "Use torch.where or torch.cond there, or turn off the setting that leads to it."
        raise Refusal("Python that reads a tensor's values", line_of_error(error), advice) from None
    except Exception as error:  # PyTorch has many kinds.
        raise Refusal(
            f"this, as {first_line(error)}", line_of_error(error), is_final=False
        ) from error
