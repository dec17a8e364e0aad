"""Swaps functions of transformers for others that take the same arguments."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# ruff: noqa: ANN401

StandIns = Mapping[str, Callable[..., Any]]  # One may leave a call alone with NotImplemented.


def _or_else(stand_in: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        result = stand_in(*args, **kwargs)
        return own(*args, **kwargs) if result is NotImplemented else result

    return either


@contextmanager
def standing_in(module: torch.nn.Module, stand_ins: StandIns) -> Iterator[None]:
    """Each model's file has its own copy of a function, so all that define a layer are searched."""
    sources = {kind.__module__ for layer in module.modules() for kind in type(layer).__mro__}
    with ExitStack() as undoing:
        for names in (vars(sys.modules[x]) for x in sources if x.startswith("transformers.")):
            for name in stand_ins.keys() & names.keys():
                undoing.callback(names.__setitem__, name, names[name])
                names[name] = _or_else(stand_ins[name], names[name])
        yield
