"""Measures what share of a training step Onward runs. A step ends when an optimizer has stepped."""

import functools
import logging
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary


@dataclass
class _Reading:
    preparations: int = 0
    onwards_seconds: float = 0
    time: float = field(default_factory=time.perf_counter)


_total = _Reading()
_parameters = WeakIdKeyDictionary()
_at_last_step: "weakref.WeakKeyDictionary[object, _Reading]" = weakref.WeakKeyDictionary()
_told: "weakref.WeakSet[object]" = weakref.WeakSet()
_latest: list[float] = []


def latest() -> float | None:
    """The share of the latest step's time that Onward ran, from 0 to 1, or None before any.

    Steps in which something was compiled do not count.
    """
    return _latest[0] if _latest else None


def note_preparation() -> None:
    _total.preparations += 1


@contextmanager
def running() -> Iterator[None]:
    start = time.perf_counter()
    yield
    _total.onwards_seconds += time.perf_counter() - start


def watch(tensors: Iterable[object]) -> None:
    """Measures the steps of any optimizer that has one of these parameters."""
    _parameters.update({x: True for x in tensors if isinstance(x, torch.nn.Parameter)}.items())
    _register_hook()


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_end_step))


def _end_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not any(x in _parameters for group in optimizer.param_groups for x in group["params"]):
        return
    before = _at_last_step.get(optimizer)
    now = _at_last_step[optimizer] = replace(_total, time=time.perf_counter())
    if before is None or before.preparations != now.preparations:
        return
    seconds = now.time - before.time
    _latest[:] = [(now.onwards_seconds - before.onwards_seconds) / seconds]
    if optimizer not in _told:
        _told.add(optimizer)
        # Python shows no lower level unless logging is set up.
        logging.getLogger("onward").warning(
            "Onward runs %.0f%% of a step of %.3g s; the rest is PyTorch's and the loop's",
            100 * _latest[0],
            seconds,
        )
