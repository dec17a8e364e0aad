"""Gives Onward as much of one of torch.compile's graphs as it can run, and PyTorch the rest."""

import itertools
import operator
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import _StopRecomputationError, checkpoint

from onward._library import Error, Notice
from onward._torch.autograd import hooks_deferred, recomputing
from onward._torch.translation import Translation, is_size, leaves_of
from onward._torch.widening import Widening, name_of

MOST_TRANSLATIONS = 8  # Of one piece: each value of an argument that is no tensor needs its own.
FIXTURES = ("placeholder", "get_attr", "output")
CHECKPOINT = "tag_activation_checkpoint"
AUTOCASTS = ("_enter_autocast", "_exit_autocast")

# ruff: noqa: ANN401

_told: set[str] = set()
_pieces: "weakref.WeakValueDictionary[str, Piece]" = weakref.WeakValueDictionary()


def tell(what: str, reason: object) -> None:
    if what not in _told:
        _told.add(what)
        message = f"{what} stays with PyTorch: {str(reason).strip().splitlines()[0]}"
        warnings.warn(message, Notice, stacklevel=2)


def _extract(root: fx.GraphModule, nodes: Sequence[fx.Node]) -> tuple[Any, list[Any], list[Any]]:
    """A module of these nodes alone, the nodes that it takes, and those that it gives."""
    inside = set(nodes)
    takes = list({x: None for node in nodes for x in node.all_input_nodes if x not in inside})
    gives = [node for node in nodes if not inside.issuperset(node.users)]
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in takes}
    for node in takes:
        copies[node].meta = node.meta
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in gives))
    return fx.GraphModule(root, graph), takes, gives


def _has_tensors(node: fx.Node) -> bool:
    examples = [x.meta.get("example_value") for x in (node, *node.all_input_nodes)]
    return any(isinstance(x, torch.Tensor | torch.SymInt) for x in leaves_of(examples))


def _translated(module: fx.GraphModule, args: Sequence[Any], precision: str) -> Callable[..., Any]:
    """A function of a call's arguments, which follows the autocast that is now in force."""
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != torch.bfloat16:
        raise Error("it runs under autocast to float16; use bfloat16")
    widening = Widening(module, args) if Widening.is_needed(args) else None
    if widening is not None:
        module, precision = widening.module, "bf16" if widening.has_narrow_products else precision
    with torch.autocast("cpu", enabled=False):
        translation = Translation(module, args, precision)

    def run(args: Sequence[Any]) -> Any:
        with torch.autocast("cpu", enabled=False):
            result = translation(args)
        return result if widening is None else widening.narrowed(result)

    return run


class _Prober(fx.Interpreter):
    """Runs a graph in PyTorch, and tries each kind of node on Onward by itself."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.refused: dict[fx.Node, Exception | None] = {}  # None for what computes nothing.
        self._verdicts: dict[str, Exception | None] = {}

    def _try(self, node: fx.Node) -> Exception | None:
        module, takes, _ = _extract(self.module, [node])
        try:
            if node.target in ("item", "tolist"):
                raise Error("it reads a number out of a tensor")
            _translated(module, [self.env[x] for x in takes], "fp32")
        except Exception as error:
            return error
        return None

    def run_node(self, node: fx.Node) -> Any:
        if node.op not in FIXTURES and not _has_tensors(node):
            self.refused[node] = None
        elif node.op not in FIXTURES:
            operands = leaves_of(self.fetch_args_kwargs_from_env(node))
            kinds = [(x.dtype, x.dim()) if isinstance(x, torch.Tensor) else x for x in operands]
            kind = repr((node.target, kinds))
            if kind not in self._verdicts:
                self._verdicts[kind] = self._try(node)
            if self._verdicts[kind] is not None:
                self.refused[node] = self._verdicts[kind]
        return super().run_node(node)


class Piece:
    """A graph, which is translated when it is first called."""

    calls = 0  # Of all pieces.

    def __init__(self, module: fx.GraphModule, precision: str, may_split: bool = True) -> None:
        self._module, self._precision, self._may_split = module, precision, may_split
        self._translations: dict[str, Callable[..., Any]] = {}
        self._instead: Callable[..., Any] | None = None
        # torch.compile hands a Python float that varies over as a tensor, and reads it out again.
        self._read_out = [
            i
            for i, node in enumerate(module.graph.find_nodes(op="placeholder"))
            if any(user.target in ("item", "tolist") for user in node.users)
        ]

    def __call__(self, *args: Any) -> Any:
        Piece.calls += 1
        if self._instead is not None:
            return self._instead(*args)
        try:
            with hooks_deferred():
                return self._translation_for(args)(args)
        except _StopRecomputationError:  # A checkpoint has all that it needs.
            raise
        except Exception as error:  # The exporter has many kinds.
            failure = error
        if getattr(failure, "status", None) == "out_of_memory":
            raise failure
        # If the arguments are to blame, this raises PyTorch's own error, and Onward stays in use.
        instead = self._split(args) if self._may_split else None
        try:
            result = (instead or self._module.forward)(*args)
        except _StopRecomputationError:
            self._settle(instead, failure)
            raise
        self._settle(instead, failure)
        return result

    def _settle(self, instead: Callable[..., Any] | None, failure: Exception) -> None:
        if instead is None:
            tell(self._description(), failure)
        self._instead = instead or self._module.forward
        self._translations.clear()

    def _description(self) -> str:
        names = [name_of(node) for node in self._module.graph.nodes if node.op not in FIXTURES]
        return f"the graph from {names[0]} to {names[-1]}" if names else "an empty graph"

    def _translation_for(self, args: Sequence[Any]) -> Callable[..., Any]:
        constants = [
            None if isinstance(x, torch.Tensor) or is_size(x) else x for x in leaves_of(args)
        ]
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        key = repr((constants, modes, [args[i].tolist() for i in self._read_out]))
        if key not in self._translations:
            if len(self._translations) == MOST_TRANSLATIONS:
                raise Error("a Python number that it reads keeps changing; make it a tensor")
            self._translations[key] = _translated(self._module, args, self._precision)
        return self._translations[key]

    def _split(self, args: Sequence[Any]) -> Callable[..., Any] | None:
        """The same graph, cut at the nodes that Onward refuses."""
        prober = _Prober(self._module)
        same_mode = torch.set_grad_enabled(torch.is_grad_enabled())
        with torch.random.fork_rng(devices=[]), same_mode, hooks_deferred():
            prober.run(*(x.clone() if isinstance(x, torch.Tensor) else x for x in args))
        reasons = {name_of(node): error for node, error in prober.refused.items() if error}
        if not reasons:
            return None
        tell(", ".join(reasons), next(iter(reasons.values())))
        return _cut(self._module, prober.refused.__contains__, self._precision, may_split=False)


def compile_graph(module: fx.GraphModule, precision: str) -> Callable[..., Any]:
    """PyTorch itself takes checkpoints and switches autocast, and Onward runs what they enclose."""
    marks = {CHECKPOINT, *AUTOCASTS}
    if not any(name_of(node) in marks for node in module.graph.nodes):
        return _piece_for(module, precision, may_split=True)
    marks.add("_set_grad_enabled")  # A piece must end in the mode that it began in.
    return _cut(module, lambda node: name_of(node) in marks, precision, may_split=True)


def _cut(
    module: fx.GraphModule, stays: Callable[[fx.Node], bool], precision: str, may_split: bool
) -> Callable[..., Any]:
    """The same graph, with a Piece for each run of nodes between those that stay."""
    graph, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    for is_pytorchs, run in itertools.groupby(
        list(module.graph.nodes), lambda node: node.op in FIXTURES or stays(node)
    ):
        nodes = list(run)
        if is_pytorchs or not any(_is_worthwhile(node) for node in nodes):
            copies.update((x, graph.node_copy(x, copies.__getitem__)) for x in nodes)
            continue
        part, takes, gives = _extract(module, nodes)
        piece = _piece_for(part, precision, may_split)
        whole = graph.call_function(_as_function(piece), tuple(copies[x] for x in takes))
        copies.update((x, fx.Proxy(whole)[i].node) for i, x in enumerate(gives))
    for node in graph.nodes:
        if name_of(node) == CHECKPOINT:
            body = compile_graph(getattr(module, node.args[0].target), precision)
            node.target, node.args, node.kwargs = _checkpointed(body), node.args[1:], {}
    return fx.GraphModule(module, graph).forward


def _is_worthwhile(node: fx.Node) -> bool:
    example = node.meta.get("example_value")
    is_picked = node.target is operator.getitem and isinstance(node.args[1], int)
    return isinstance(example, torch.Tensor) and not example._is_view() and not is_picked


def _as_function(piece: Piece) -> Callable[..., Any]:
    def run_on_onward(*args: Any) -> Any:
        return piece(*args)

    return run_on_onward


def _checkpointed(body: Callable[..., Any]) -> Callable[..., Any]:
    """The checkpoint is for the nodes of `body` that stay with PyTorch."""

    def run_checkpointed(*args: Any) -> Any:
        return checkpoint(recomputing()(body), *args, use_reentrant=False)

    return run_checkpointed


def _piece_for(module: fx.GraphModule, precision: str, may_split: bool) -> Piece:
    """Graphs that differ only in their names, as a model's layers do, share one piece."""
    nodes = list(module.graph.nodes)
    places = {node: i for i, node in enumerate(nodes)}

    def spelled(x: Any) -> Any:
        if isinstance(x, fx.Node):
            return f"%{places[x]}"
        if isinstance(x, torch.Tensor):
            return type(x).__name__, x.dtype, x.device, x.layout, x.shape, x.requires_grad
        return x

    def target_of(node: fx.Node) -> object:
        if node.op in ("get_attr", "call_module"):  # What it names is this module's alone.
            return id(module)
        return (
            id(node.target) if callable(node.target) else node.op == "call_method" and node.target
        )

    rows = [(target_of(x), x.args, dict(x.kwargs), x.meta.get("example_value")) for x in nodes]
    key = repr((precision, may_split, fx.node.map_aggregate(rows, spelled)))
    return _pieces.setdefault(key, Piece(module, precision, may_split))
