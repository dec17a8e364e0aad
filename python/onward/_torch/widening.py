"""Turns a graph that PyTorch runs in bfloat16 into one for Onward's mixed precision.

The new graph casts its bfloat16 inputs to float32 and stays in that type, so it can be checked as
tightly as any other. Onward narrows the operands of products again, and cancels the two casts, so a
bfloat16 weight is read where it lies.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from onward._library import Error
from onward._torch.translation import leaves_of

# Parts of the names of the functions that multiply matrices.
PRODUCTS = ("linear", "mm", "matmul", "einsum", "conv", "attention", "lstm", "gru", "rnn")

# ruff: noqa: ANN401


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _is_narrow(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dtype == torch.bfloat16


def _gives_narrow(node: fx.Node) -> bool:
    return any(map(_is_narrow, leaves_of(node.meta.get("example_value"))))


def _widened(value: Any) -> Any:
    return map_aggregate(value, lambda x: x.float() if _is_narrow(x) else x)


class Widening:
    """`module` is the new graph. `has_narrow_products` says if the old one multiplied in bf16."""

    def __init__(self, module: fx.GraphModule, args: Sequence[Any]) -> None:
        graph = copy.deepcopy(module.graph)
        narrow = [node for node in graph.nodes if _gives_narrow(node)]
        self.has_narrow_products = any(
            node.op != "placeholder" and part in name_of(node)
            for node in narrow
            for part in PRODUCTS
        )
        results = leaves_of(graph.output_node().args[0])
        examples = [x.meta.get("example_value") if isinstance(x, fx.Node) else x for x in results]
        self._is_result_narrow = [_is_narrow(x) for x in leaves_of(examples)]
        for node in graph.nodes:
            _widen_arguments(node)
        last = graph.find_nodes(op="placeholder")[-1]
        for node in (x for x in narrow if x.op == "placeholder"):
            users = list(node.users)
            with graph.inserting_after(last):
                wide = graph.call_function(_widened, (node,))
            for user in users:
                user.replace_input_with(node, wide)
        self.module = fx.GraphModule(module, graph)
        self._refuse_writes(args)

    @staticmethod
    def is_needed(args: Sequence[Any]) -> bool:
        """Any other bfloat16 value is a rounding that the model asks for, and stays one."""
        tensors = [x for x in leaves_of(args) if isinstance(x, torch.Tensor)]
        return bool(tensors) and (torch.is_autocast_enabled("cpu") or any(map(_is_narrow, tensors)))

    def _refuse_writes(self, args: Sequence[Any]) -> None:
        """They would go to the float32 copy. Batch normalisation's leave no mark but the values."""

        def copied(x: Any) -> Any:
            return _widened(x.detach().clone()) if isinstance(x, torch.Tensor) else x

        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
            copies = map_aggregate(args, copied)
            with torch.autocast("cpu", enabled=False):
                self.module.forward(*copies)
        for x, after in zip(leaves_of(args), leaves_of(copies), strict=True):
            if _is_narrow(x) and (after._version or not after.allclose(x.float(), 0, 0, True)):
                raise Error("it writes to a tensor of bfloat16")

    def narrowed(self, result: Any) -> Any:
        """The new graph's result, in the types of the old one's."""
        marks = iter(self._is_result_narrow)
        return map_aggregate(result, lambda x: x.bfloat16() if next(marks) else x)


def _widen_arguments(node: fx.Node) -> None:
    arguments = leaves_of((node.args, node.kwargs))
    if node.target == "view" and any(isinstance(x, torch.dtype) for x in arguments):
        raise Error("it reads a tensor's bits as another type")
    if node.target == "bfloat16":
        node.target = "float"
    node.args, node.kwargs = map_aggregate(
        (node.args, node.kwargs), lambda x: torch.float32 if x is torch.bfloat16 else x
    )
