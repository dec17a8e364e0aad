"""Runs PyTorch code so that Onward can get the same numbers from it."""

import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from onward._torch.capture import is_below_zero
from onward._torch.operators import DRAWS
from onward._torch.recurrent import GATES, is_packed_call
from onward._torch.refusals import Refusal, line_among, line_of_caller

# ruff: noqa: ANN401

Result = TypeVar("Result")

_DROPOUTS = (functional.dropout, torch.dropout, torch.dropout_)
# Where a function takes its rate of dropout.
_RATE_PLACES = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
}
_DRAW_ADVICE = (
    "Use torch.rand, torch.randn or torch.bernoulli, or turn off the setting that asks for it."
)


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        place = _RATE_PLACES.get(function)
        if function in GATES:
            place = 5 + is_packed_call(args)
        if place is not None and place < len(args):
            args = (*args[:place], 0.0, *args[place + 1 :])
        elif place is not None:
            kwargs["dropout_p"] = 0.0
        return function(*args, **kwargs)


class TakingBranches(TorchFunctionMode):
    """PyTorch's own way to run torch.cond does not work under a dispatch mode."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.higher_order.cond:
            return args[1 if args[0] else 2](*args[3])
        return function(*args, **kwargs or {})


class ListingCalls(TorchFunctionMode):
    """Lists the calls that make tensors, but for those that Onward turns on and off by itself."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[object] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        counts_batches = function is torch.Tensor.add_ and result.dim() == 0
        if self.calls[-1:] == [torch.rand] and is_below_zero(function, args):
            self.calls.pop()
        elif isinstance(result, torch.Tensor | tuple) and not isinstance(result, torch.Size):
            self.calls += [] if counts_batches or function in _DROPOUTS else [function]
        return result


class _WithPattern(TorchDispatchMode):
    """Puts the pattern of primitives.py in the place of random numbers."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        may_draw = torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())
        if function in DRAWS or not may_draw:
            return DRAWS.get(function, function)(*args, **kwargs or {})
        state = torch.get_rng_state()
        result = function(*args, **kwargs or {})
        if not torch.equal(state, torch.get_rng_state()):
            raise Refusal(f"the random operator {function}", line_of_caller(), _DRAW_ADVICE)
        return result


def _other_generators() -> object:
    _, keys, *place = np.random.get_state()
    return random.getstate(), keys.tobytes(), place


def _line_that_draws(run: Callable[[], object]) -> str:
    state, lines, tracer = _other_generators(), [""], sys.gettrace()

    def trace(frame: FrameType, event: str, _: object) -> Any:
        line = line_among([(frame.f_code.co_filename, frame.f_lineno)])
        if event == "line" and _other_generators() == state:
            lines[0] = line
        return trace if line else None

    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(tracer)
    return lines[0]


def repeatably(run: Callable[[], Result]) -> Result:
    """Refuses the random numbers that a file cannot draw."""
    state = _other_generators()
    with _WithPattern():
        result = run()
    if state != _other_generators():
        raise Refusal("NumPy's or Python's random numbers", _line_that_draws(run), _DRAW_ADVICE)
    return result
