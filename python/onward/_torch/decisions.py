"""Two kinds of `if` on a tensor that a file can hold: one that only raises, and LayerDrop's."""

import dis
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from onward._torch.primitives import ops
from onward._torch.refusals import line_of_caller

# ruff: noqa: ANN401

fx.node.has_side_effect(ops.require.default)


def _answer_that_raises(frame: FrameType) -> bool | None:
    """To the frame's present test, if a `raise` follows from one with no further choice."""
    steps = [x for x in dis.get_instructions(frame.f_code) if x.offset >= frame.f_lasti]
    test, *rest = (x for x in steps if x.opname not in ("TO_BOOL", "EXTENDED_ARG"))
    if not (test.opname.startswith("POP_JUMP") and test.opname.endswith(("TRUE", "FALSE"))):
        return None
    ends = (
        x.opname for x in rest if x.opcode in dis.hasjrel or x.opname.startswith(("RAI", "RET"))
    )
    return test.opname.endswith("FALSE") if next(ends, "") == "RAISE_VARARGS" else None


class Decisions(TorchFunctionMode):
    """It must be the innermost mode, so that the model's code is its caller."""

    def __init__(self) -> None:
        super().__init__()
        self.has_layer_drop = False
        self._draw: Tensor | None = None  # The latest random scalar,
        self._is_low: Tensor | None = None  # its comparison with a rate,
        self._skips: Tensor | None = None  # and that again once Python has asked for it.
        self._skipping: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__bool__:
            frame = sys._getframe(1)
            # The check sees all layers skipped, or none. That would not tell a `break` in other
            # code from the `continue` that transformers always means.
            if args[0] is self._is_low and frame.f_globals["__name__"].startswith("transformers."):
                self._skips, self.has_layer_drop = args[0], True
                return False
            if (raises := _answer_that_raises(frame)) is not None:
                holds = args[0] == 0 if raises else args[0] != 0
                ops.require(holds, f"the module raises no error at {line_of_caller()}")
                return not raises
        result = function(*args, **kwargs or {})
        if function is torch.rand and result.dim() == 0:
            self._draw = result
        elif function in (Tensor.lt, Tensor.__lt__) and args[0] is self._draw:
            self._is_low = result
        return result

    def _before(self, layer: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self._skips is not None:
            self._skipping[layer] = self._skips, next(iter((*args, *kwargs.values())))
            self._skips = None

    def _after(self, layer: torch.nn.Module, _: object, result: Any) -> Any:
        if layer not in self._skipping:
            return result
        first, *others = result if isinstance(result, tuple) else [result]
        first = torch.where(*self._skipping.pop(layer), first)
        return (first, *others) if isinstance(result, tuple) else first

    @contextmanager
    def within(self, module: torch.nn.Module) -> Iterator[None]:
        """A layer that LayerDrop may skip always runs, and the draw chooses its input or result."""
        lists = (x for x in module.modules() if isinstance(x, torch.nn.ModuleList))
        with ExitStack() as undoing:
            for layer in {layer for layers in lists for layer in layers.children()}:
                undoing.enter_context(
                    layer.register_forward_pre_hook(self._before, with_kwargs=True)
                )
                undoing.enter_context(layer.register_forward_hook(self._after))
            with self:
                yield
