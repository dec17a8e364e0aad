"""Undoes whatever running a module does to it, and to the random generators."""

import random
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# ruff: noqa: ANN401

_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_MOST_DEPTH = 3  # Of plain objects below a layer, such as a configuration and those within it.


def _saved_tensor(x: Tensor) -> Callable[[], None]:
    """Parameters are too large to copy, so KeepingParameters looks after their elements."""
    data = x.data
    values = None if isinstance(x, torch.nn.Parameter) else data.clone()

    def restore() -> None:
        if not x.data.is_set_to(data):
            x.data = data
        if values is not None and not torch.equal(data, values):
            data.copy_(values)

    return restore


def _saved_container(x: Any) -> Callable[[], None]:
    contents = list(x.items() if isinstance(x, dict) else x)

    def identities(items: Any) -> list[object]:
        return [(k, id(y)) for k, y in items] if isinstance(x, dict) else [id(y) for y in items]

    def restore() -> None:
        if identities(x.items() if isinstance(x, dict) else x) != identities(contents):
            x.clear()
            x.extend(contents) if isinstance(x, list) else x.update(contents)

    return restore


def _savers(module: torch.nn.Module) -> Iterator[Callable[[], None]]:
    waiting: list[tuple[object, int]] = [(module, 0)]
    seen = set()
    while waiting:
        x, depth = waiting.pop()
        if id(x) in seen or isinstance(x, _CODE):
            continue
        seen.add(id(x))
        if isinstance(x, Tensor):
            yield from [_saved_tensor(x)] if x.layout == torch.strided and x.is_cpu else []
        elif isinstance(x, dict | list | set | tuple):
            yield from [] if isinstance(x, tuple) else [_saved_container(x)]
            waiting += [(y, depth) for y in (x.values() if isinstance(x, dict) else x)]
        elif isinstance(x, torch.nn.Module):
            waiting.append((vars(x), 0))
        elif hasattr(x, "__dict__") and depth < _MOST_DEPTH:
            waiting.append((vars(x), depth + 1))


@contextmanager
def undisturbed(module: torch.nn.Module) -> Iterator[None]:
    restorers, states = list(_savers(module)), (random.getstate(), np.random.get_state())
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for restore in restorers:
            restore()
        random.setstate(states[0])
        np.random.set_state(states[1])


class KeepingParameters(TorchDispatchMode):
    """Copies a parameter just before it is written to, and puts it back at the end."""

    supports_higher_order_operators = True

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._unwritten = {x.untyped_storage()._cdata: x.data for x in module.parameters()}
        self._written: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        writes = isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable
        for x in (*args[:1], kwargs.get("out")) if writes else ():
            if isinstance(x, Tensor) and x.untyped_storage()._cdata in self._unwritten:
                storage = self._unwritten.pop(x.untyped_storage()._cdata).untyped_storage()
                self._written.append((storage, storage.clone()))
        return function(*args, **kwargs)

    def __exit__(self, *problem: Any) -> None:
        super().__exit__(*problem)
        for storage, contents in self._written:
            storage.copy_(contents)
