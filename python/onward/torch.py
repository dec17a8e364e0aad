"""Onward inside PyTorch's autograd: `Module(model)`, or torch.compile(model, backend="onward")."""

import copy
import functools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch._dynamo

from onward._torch import regions
from onward._torch.pieces import compile_graph
from onward._torch.share import latest as share
from onward._torch.share import note_preparation, watch

__all__ = ["Module", "backend", "share"]

# ruff: noqa: ANN401


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, str] | None = None,
) -> Callable[..., Any]:
    """What torch.compile knows as "onward". Its one option is `precision`, "fp32" or "bf16".

    The modes choose among Inductor's ways to the same result, so all are alike here.
    """
    note_preparation()
    watch(example_inputs)
    return compile_graph(graph, _checked_precision(**(options or {})))


def _checked_precision(precision: str = "fp32") -> str:
    if precision not in ("fp32", "bf16"):
        raise ValueError(f"precision is {precision!r}, but must be 'fp32' or 'bf16'")
    return precision


class Module(torch.nn.Module):
    """Stands in for `module`, and has Onward run its forward and backward passes.

    The result is an instance of the module's class too, and the two share all their attributes. So
    a trainer finds the model that it expects. What Onward cannot run stays with PyTorch, and a
    warning names it.
    """

    _original: torch.nn.Module
    _region: regions.Region
    _own_forward: Callable[..., Any]

    def __new__(
        cls, module: torch.nn.Module, *, precision: Literal["fp32", "bf16"] = "fp32"
    ) -> "Module":
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"expected a torch.nn.Module, but got a {type(module).__name__}")
        module = module._original if isinstance(module, Module) else module
        region = regions.take_over(module, _checked_precision(precision))
        base: Any = type(module)
        self: Module = object.__new__(_class_for(base))
        own = {"_original": module, "_region": region, "_own_forward": module.forward}
        for name, value in (own | {"__dict__": vars(module)}).items():
            object.__setattr__(self, name, value)
        return self

    def __init__(
        self, module: torch.nn.Module, *, precision: Literal["fp32", "bf16"] = "fp32"
    ) -> None:
        pass  # The attributes are the module's, and must not be made anew.

    @property
    def _compiled_call_impl(self) -> None:
        """Hides the module's own, which keeps its calls with PyTorch."""

    def __getattr__(self, name: str) -> Any:
        if name == "module" and name not in self._modules:
            return self._original
        return super().__getattr__(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Module":
        return _rebuild(copy.deepcopy(self._original, memo), {"precision": self._region.precision})

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _rebuild, (self._original, {"precision": self._region.precision})


def _rebuild(module: torch.nn.Module, options: dict[str, Any]) -> Module:
    return Module(module, **options)


class _Forward:
    """A Module's `forward`: the module's own, or whatever a trainer has put in its place, run on
    Onward. PEFT calls it directly, and TRL and Accelerate replace it."""

    def __init__(self, base: type[torch.nn.Module]) -> None:
        self._base = base
        self._wrapped: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def __get__(self, model: Module | None, owner: type | None = None) -> Any:
        if model is None:
            return self._base.forward
        original, region = model._original, model._region
        inner = original.forward
        compiles = region.is_compiled and inner == model._own_forward
        is_method = isinstance(inner, types.MethodType) and inner.__self__ is original

        @functools.wraps(inner.__func__ if is_method else inner)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return region.run(inner, args[is_method:], kwargs, compiles)

        self._wrapped[forward] = inner
        return types.MethodType(forward, original) if is_method else forward

    def __set__(self, model: Module, value: Any) -> None:
        function = value.__func__ if isinstance(value, types.MethodType) else value
        if isinstance(function, types.FunctionType) and function in self._wrapped:
            value = self._wrapped[function]  # It is being put back, perhaps after every step.
        elif isinstance(value, types.MethodType) and value.__self__ is model:
            value = types.MethodType(function, model._original)
        vars(model._original)["forward"] = value

    def __delete__(self, model: Module) -> None:
        del model._original.forward


@functools.cache
def _class_for(base: Any) -> Any:
    """It has the names of `base`, by which libraries look up and save a model's class."""
    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__slots__": tuple(Module.__annotations__),
        "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),  # As from_pretrained calls it.
        "forward": _Forward(base),
    }
    if hasattr(base, "generate"):

        @functools.wraps(base.generate)
        def generate(self: Module, *args: Any, **kwargs: Any) -> Any:
            with regions.entered(regions.PYTORCH):  # Or each block would be traced for its cache.
                return base.generate(self._original, *args, **kwargs)

        members["generate"] = generate
    return types.new_class(base.__name__, (Module, base), exec_body=lambda x: x.update(members))


if "onward" not in torch.compiler.list_backends():  # An installed package has an entry point.
    torch._dynamo.register_backend(backend, name="onward")
