"""Swaps functions of transformers for others that take the same arguments."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# ruff: noqa: ANN401

StandIns = Mapping[str, Callable[..., Any]]  # One may leave a call alone with NotImplemented.


def or_else(stand_in: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        result = stand_in(*args, **kwargs)
        return own(*args, **kwargs) if result is NotImplemented else result

    return either


def namespaces_of(module: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """The globals of each Python module that defines one of its layers, by that module's name."""
    sources = {kind.__module__ for layer in module.modules() for kind in type(layer).__mro__}
    return {source: vars(sys.modules[source]) for source in sources & sys.modules.keys()}


@contextmanager
def standing_in(module: torch.nn.Module, stand_ins: StandIns) -> Iterator[None]:
    """Each model's file has its own copy of a function, so all that define a layer are searched."""
    with ExitStack() as undoing:
        for names in (x for k, x in namespaces_of(module).items() if k.startswith("transformers.")):
            for name in stand_ins.keys() & names.keys():
                undoing.callback(names.__setitem__, name, names[name])
                names[name] = or_else(stand_ins[name], names[name])
        yield
