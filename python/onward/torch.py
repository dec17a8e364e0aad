"""Onward inside PyTorch's autograd: `Module(model)`, or torch.compile(model, backend="onward")."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch._dynamo

from onward._torch.pieces import Piece
from onward._torch.tracing import share_parts

__all__ = ["Module", "backend"]

# ruff: noqa: ANN401


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, str] | None = None,
) -> Callable[..., Any]:
    """What torch.compile knows as "onward". Its one option is `precision`, "fp32" or "bf16"."""
    return Piece(graph, _checked_precision(**(options or {})))


def _checked_precision(precision: str = "fp32") -> str:
    if precision not in ("fp32", "bf16"):
        raise ValueError(f"precision is {precision!r}, but must be 'fp32' or 'bf16'")
    return precision


class Module(torch.nn.Module):
    """Stands in for `module`: it has the same parameters, state_dict and attributes.

    Onward runs its forward and backward passes. What Onward cannot run stays with PyTorch, and a
    warning names it.
    """

    module: torch.nn.Module

    def __init__(
        self, module: torch.nn.Module, *, precision: Literal["fp32", "bf16"] = "fp32"
    ) -> None:
        super().__init__()
        options = {"precision": _checked_precision(precision)}
        compiled = torch.compile(module, backend=backend, options=options)
        self.__dict__.update(module=module, _compiled=compiled, _options=options)
        share_parts(module, self)
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # transformers gives Logger this method, at which PyTorch would cut the graph in two.
        once = {logging.Logger.warning_once} if hasattr(logging.Logger, "warning_once") else set()
        config = torch._dynamo.config
        with config.patch(
            ignore_logger_methods=config.ignore_logger_methods | once, allow_rnn=True
        ):
            return self._compiled(*args, **kwargs)

    def train(self, mode: bool = True) -> "Module":
        self.module.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __getitem__(self, index: int) -> Any:
        return self.module[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.module, self._options)


def _rebuild(module: torch.nn.Module, options: dict[str, Any]) -> Module:
    return Module(module, **options)


if "onward" not in torch.compiler.list_backends():  # An installed package has an entry point.
    torch._dynamo.register_backend(backend, name="onward")
