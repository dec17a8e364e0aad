"""Decides which parts of a model are compiled, and sends their calls to Onward.

A model that repeats a block is compiled block by block. Equal blocks then share one trace and one
check, each block's activations go as its gradients come, and it does not matter what a trainer has
done to the model's own forward method. The calls are caught where Module.compile() catches them,
which copies and pickles leave out.
"""

import functools
import logging
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from onward._torch import share, trl_head
from onward._torch.autograd import recomputing, saved_tensors_hooks
from onward._torch.heads import Heads
from onward._torch.pieces import Piece, compile_graph, tell

PYTORCH = "pytorch"  # In the place of a precision, it leaves everything to PyTorch.
CONTAINERS = (nn.ModuleList, nn.ModuleDict)
# transformers' blocks, and the attribute through which they call torch.utils.checkpoint.
CHECKPOINTING_CLASS, CHECKPOINTER = "GradientCheckpointingLayer", "_gradient_checkpointing_func"
UNTRACED = (nn.Linear, nn.Embedding, nn.EmbeddingBag)  # Outside the blocks; see heads.py.

# ruff: noqa: ANN401

_precision: ContextVar[str | None] = ContextVar("precision", default=None)
_compilers: dict[object, "_Compiler"] = {}


@contextmanager
def entered(precision: str) -> Iterator[None]:
    """The outermost call of a model decides how all of its parts run."""
    with ExitStack() as stack:
        if _precision.get() is None:
            stack.callback(_precision.reset, _precision.set(precision))
            if precision != PYTORCH:
                stack.enter_context(Heads(precision))
                stack.enter_context(trl_head.standing_in(precision))
        yield


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _Compiler:
    """Serves modules of one kind. PyTorch keeps graphs, and what it learns about the sizes that
    change, by the code that it compiles. So each kind has a copy of that code."""

    def __init__(self, precision: str) -> None:
        def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[object]) -> Any:
            share.note_preparation()
            share.watch(example_inputs)
            return compile_graph(graph, precision)

        code = _call.__code__.replace(co_name=f"call_{len(_compilers)}")
        self._compiled = torch.compile(types.FunctionType(code, globals()), backend=backend)
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._most_modules = 0

    def run(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._modules.add(module)
        self._most_modules = max(self._most_modules, len(self._modules))
        config = torch._dynamo.config
        # transformers gives Logger this method, at which PyTorch would cut the graph in two.
        once = {logging.Logger.warning_once} if hasattr(logging.Logger, "warning_once") else set()
        # A block that reads its own number, as for a cache of keys, is traced apart from the rest.
        limit = config.recompile_limit * self._most_modules
        settings = config.patch(
            ignore_logger_methods=config.ignore_logger_methods | once,
            allow_rnn=True,
            skip_nnmodule_hook_guards=False,
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
            recompile_limit=limit,
            accumulated_recompile_limit=max(limit, config.accumulated_recompile_limit),
        )
        with ExitStack() as stack:
            if isinstance(_get_current_function_mode(), Heads):
                stack.enter_context(_pop_mode_temporarily())
            stack.enter_context(settings)
            # Graphs keep their order, so that a checkpoint's second pass takes the first's.
            put_latest_first = torch._C._dynamo.eval_frame._set_lru_cache
            stack.callback(put_latest_first, put_latest_first(False))
            calls = Piece.calls
            result = self._compiled(function, *args, **kwargs)
        if Piece.calls == calls:
            reason = "torch.compile finds no graph in it, and TORCH_LOGS=graph_breaks says why"
            tell(type(module).__name__, reason)
        return result


class Region:
    """Runs a module's calls: compiled, or else as they are but for their heads."""

    def __init__(self, module: nn.Module, precision: str, is_compiled: bool) -> None:
        self._module, self.is_compiled = weakref.ref(module), is_compiled
        self.precision = self._latest = precision
        self._kind = (
            type(module),
            tuple(x.shape for x in module.parameters()) if is_compiled else (),
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._owner()
        if torch.compiler.is_compiling() or not (self.is_compiled and _takes_checkpoint(module)):
            return self.run(module._call_impl, args, kwargs, self.is_compiled)
        # The checkpoint stays outside, since torch.compile gives up all of one that it cannot trace
        # in one piece.
        checkpointer = vars(module)[CHECKPOINTER]
        vars(module)[CHECKPOINTER] = functools.partial(self._checkpoint, checkpointer)
        try:
            return self.run(module._call_impl, args, kwargs, compiles=False)
        finally:
            vars(module)[CHECKPOINTER] = checkpointer

    def _checkpoint(self, checkpointer: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def compiled(*args: Any, **kwargs: Any) -> Any:
            with recomputing(saved_tensors_hooks() is not None):  # A reentrant one has no hooks.
                return self.run(function, args, kwargs, compiles=True)

        return checkpointer(compiled, *args, **kwargs)

    def _owner(self) -> nn.Module:
        module = self._module()
        assert module is not None
        return module

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, compiles: bool) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return function(*args, **kwargs)
        # A checkpoint repeats a call during the backward pass, and expects the same of it.
        is_repeated = torch._C._current_graph_task_id() != -1
        precision = _precision.get() or (self._latest if is_repeated else self.precision)
        if torch.is_grad_enabled():
            self._latest = precision
        with entered(precision):
            if precision == PYTORCH or not compiles:
                return function(*args, **kwargs)
            key = self._kind, precision
            if key not in _compilers:
                _compilers[key] = _Compiler(precision)
            return _compilers[key].run(self._owner(), function, args, kwargs)


def _may_take_checkpoints(module: nn.Module) -> bool:
    return any(x.__name__ == CHECKPOINTING_CLASS for x in type(module).__mro__)


def _takes_checkpoint(module: nn.Module) -> bool:
    is_asked = vars(module).get("gradient_checkpointing") and CHECKPOINTER in vars(module)
    trains = module.training and torch.is_grad_enabled()
    return bool(is_asked) and trains and _may_take_checkpoints(module)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _blocks_of(module: nn.Module) -> list[nn.Module]:
    """The layers of a container that have layers of their own and a sibling of their class, or
    that transformers marks as blocks."""
    if not isinstance(module, (nn.Sequential, *CONTAINERS)):
        return []
    layers = [x for x in module.children() if any(map(_has_weights, x.children()))]
    counts = Counter(map(type, layers))
    return [x for x in layers if counts[type(x)] > 1 or _may_take_checkpoints(x)]


def _has_blocks(module: nn.Module) -> bool:
    return any(map(_blocks_of, module.modules()))


def _catch(module: nn.Module, precision: str, is_compiled: bool) -> None:
    vars(module)["_compiled_call_impl"] = Region(module, precision, is_compiled)


def _compile_whole(module: nn.Module, precision: str) -> None:
    if isinstance(module, CONTAINERS):  # Nothing calls these.
        for child in module.children():
            _compile_whole(child, precision)
    elif _has_weights(module):
        _catch(module, precision, is_compiled=True)


def _divide(module: nn.Module, precision: str) -> None:
    blocks = set(_blocks_of(module))
    for child in filter(_has_weights, module.children()):
        has_matrix = any(x.dim() > 1 for x in child.parameters(recurse=False))
        is_whole = has_matrix and not isinstance(child, UNTRACED) and not _has_blocks(child)
        if child in blocks or is_whole:
            _compile_whole(child, precision)
        else:
            _catch(child, precision, is_compiled=False)
            _divide(child, precision)


def take_over(model: nn.Module, precision: str) -> Region:
    """Gives the region for the model's forward method. A call of `model` itself stays PyTorch's.

    Each part is caught even where the whole is compiled, since a trainer may call the parts itself.
    """
    has_blocks = _has_blocks(model)
    if has_blocks:
        _divide(model, precision)
    else:
        for child in model.children():
            _compile_whole(child, precision)
    _catch(model, PYTORCH, is_compiled=False)
    share.watch(model.parameters())
    return Region(model, precision, is_compiled=not has_blocks)
