"""One graph for both of a module's modes.

Onward turns Dropout and BatchNormalization on and off by itself. Whatever else differs between
train() and eval() goes into the branches of an If on the mode, and the rest is there once.
"""

import copy
import difflib
import itertools
from collections import defaultdict

import onnx
from onnx import helper

from onward._torch import graphs
from onward._torch.refusals import Refusal

Nodes = list[onnx.NodeProto]

IS_TRAINING = "/is_training"


def _takes_statistics(node: onnx.NodeProto) -> bool:
    return node.op_type == "BatchNormalization" and len(node.output) > 1


def set_mode(model: onnx.ModelProto, *, trains: bool, drops: bool) -> onnx.ModelProto:
    """A copy that any runtime runs so. With neither, it is the form that is saved."""
    model = copy.deepcopy(model)
    for node in graphs.nodes_of(model.graph):
        if graphs.is_marked(node, graphs.MODE) and trains:
            node.CopyFrom(graphs.constant(node.output[0], True, graphs.BOOL))
        elif node.op_type == "Dropout" and not drops:
            del node.input[2:], node.output[1:]
        elif _takes_statistics(node) and not trains:
            next(x for x in node.attribute if x.name == "training_mode").i = 0
            del graphs.marked(node, graphs.TRAINS).output[1:]
    return model


def _always_dropping(dropout: onnx.NodeProto) -> list[onnx.NodeProto]:
    """For the dropout that a module leaves on in eval(), where a Dropout node would be off."""
    (x, rate), y = dropout.input[:2], dropout.output[0]
    steps = [
        ("Sub", [f"{y}/one", rate], "share"),
        ("RandomUniformLike", [x], "draw"),
        ("CastLike", [f"{y}/share", x], "factor"),
        ("Less", [f"{y}/draw", f"{y}/factor"], "is_kept"),
        ("CastLike", [f"{y}/is_kept", x], "mask"),
        ("Div", [f"{y}/mask", f"{y}/factor"], "scale"),
    ]
    nodes = [helper.make_node(op, reads, [f"{y}/{k}"], dropout.name) for op, reads, k in steps]
    last = helper.make_node("Mul", [x, f"{y}/scale"], [y], dropout.name)
    return [graphs.constant(f"{y}/one", 1, graphs.FLOAT), *nodes, last]


def _likeness(node: onnx.NodeProto) -> object:
    """Equal for nodes that do the same to their inputs. A subgraph reads more than those."""
    if any(graphs.subgraphs_of(node)):
        return node.output[0]
    settings = [x.SerializeToString() for x in node.attribute if x.name != "training_mode"]
    marks = [(entry.key, entry.value) for entry in node.metadata_props]
    slots = (*map(bool, node.input), 1 if _takes_statistics(node) else len(node.output))
    return node.name, node.doc_string, node.op_type, slots, *settings, *marks


class _Merger:
    """Any pairing of nodes that keeps their order gives a right graph. A good one is smaller."""

    def __init__(self) -> None:
        self.nodes = [graphs.marked(graphs.constant(IS_TRAINING, False, graphs.BOOL), graphs.MODE)]
        self._merged: dict[str, str] = {}  # For each value of the evaluating graph.
        self._in_evaluation: dict[str, str] = {}  # The value that another is then equal to.
        self._choices: dict[tuple[str, str], str] = {}
        self._constants: dict[bytes, str] = {}

    def _evaluated(self, name: str) -> str:
        while name in self._in_evaluation:
            name = self._in_evaluation[name]
        return name

    def merged(self, evaluated: str) -> str:
        return self._merged.get(evaluated, evaluated)

    def choice(self, trained: str, evaluated: str, scope: str) -> str:
        evaluated = self.merged(evaluated)
        if self._evaluated(trained) == self._evaluated(evaluated):
            return trained
        if (trained, evaluated) not in self._choices:
            name = self._choices[trained, evaluated] = f"/choice_{len(self._choices)}"
            branches = {
                f"{k}_branch": helper.make_graph(
                    [helper.make_node("Identity", [x], [f"{name}/{k}"], scope)],
                    k,
                    [],
                    [onnx.ValueInfoProto(name=f"{name}/{k}")],
                )
                for k, x in (("then", trained), ("else", evaluated))
            }
            self.nodes.append(helper.make_node("If", [IS_TRAINING], [name], scope, **branches))
            self._in_evaluation[name] = evaluated
        return self._choices[trained, evaluated]

    def _add_constant(self, node: onnx.NodeProto) -> None:
        first = self._constants.setdefault(node.attribute[0].SerializeToString(), node.output[0])
        self.nodes.append(node)
        if first != node.output[0]:
            self._in_evaluation[node.output[0]] = first

    def _add_pair(self, trained: onnx.NodeProto, evaluated: onnx.NodeProto) -> None:
        pairs = zip(trained.input, evaluated.input, strict=True)
        trained.input[:] = [self.choice(a, b, trained.name) for a, b in pairs]
        self._merged.update(zip(evaluated.output, trained.output, strict=False))
        self.nodes.append(trained)

    def _add_apart(self, trained: Nodes, evaluated: Nodes) -> None:
        self._in_evaluation |= {x.output[0]: x.input[0] for x in trained if x.op_type == "Dropout"}
        for node in evaluated:
            graphs.rename_in(node, self._merged)
        for node in trained:
            if graphs.is_marked(node, graphs.UPDATES):  # Evaluation need not compute it.
                node.input[0] = self.choice(node.input[0], node.input[1], node.name)
            self.nodes.append(node)
        self.nodes += evaluated

    def add_all(self, trained: Nodes, evaluated: Nodes) -> None:
        for node in (x for x in (*trained, *evaluated) if x.op_type == "Constant"):
            self._add_constant(node)
        a, b = ([x for x in nodes if x.op_type != "Constant"] for nodes in (trained, evaluated))
        matcher = difflib.SequenceMatcher(None, [*map(_likeness, a)], [*map(_likeness, b)], False)
        for kind, i, i_end, j, j_end in matcher.get_opcodes():
            if kind == "equal":
                for pair in zip(a[i:i_end], b[j:j_end], strict=True):
                    self._add_pair(*pair)
            else:
                self._add_apart(a[i:i_end], b[j:j_end])


def _sink_into_branches(graph: onnx.GraphProto) -> None:
    """Moves each node that only one branch needs into it, so that the other mode skips it."""
    branches: list[onnx.GraphProto] = []
    readers: defaultdict[str, set[int | None]] = defaultdict(set)  # None is the main graph.
    moved: defaultdict[int | None, list[onnx.NodeProto]] = defaultdict(list)
    for value in graph.output:
        readers[value.name].add(None)
    for node in reversed(graph.node):
        places = {place for name in node.output for place in readers[name]}
        is_choice = node.input[:1] == [IS_TRAINING]
        place = places.pop() if len(places) == 1 and not is_choice else None
        moved[place].append(node)
        for name in node.input if is_choice else graphs.reads_of(node):
            readers[name].add(place)
        for branch in graphs.subgraphs_of(node) if is_choice else ():
            readers[branch.node[0].input[0]].add(len(branches))
            branches.append(branch)
    for place, branch in enumerate(branches):
        graphs.replace_nodes(branch, [*reversed(moved[place]), *branch.node])
    graphs.replace_nodes(graph, reversed(moved[None]))


def _refuse_updates(evaluation: onnx.GraphProto) -> None:
    for node in evaluation.node:
        if graphs.is_marked(node, graphs.UPDATES) or _takes_statistics(node):
            advice = "Update buffers only if self.training."
            raise Refusal("a buffer that changes in eval()", node.doc_string, advice)


def _parts(graph: onnx.GraphProto) -> tuple[list[onnx.NodeProto], dict[str, str]]:
    """Its nodes but for the last, which name the outputs, and the value of each output."""
    count = len(graph.node) - len(graph.output)
    return list(graph.node[:count]), {x.output[0]: x.input[0] for x in graph.node[count:]}


def merge(training: onnx.GraphProto, evaluation: onnx.GraphProto, inputs: list[str]) -> None:
    """Makes `training` serve for both. It gets the outputs of either."""
    _refuse_updates(evaluation)
    spelled = (_always_dropping(x) if x.op_type == "Dropout" else [x] for x in evaluation.node)
    graphs.replace_nodes(evaluation, itertools.chain(*spelled))
    made = {name for node in graphs.nodes_of(evaluation) for name in node.output if name}
    made -= {value.name for value in evaluation.output}
    graphs.rename(evaluation, {name: f"/eval{name}" for name in made})
    (trained, results), (evaluated, other_results) = _parts(training), _parts(evaluation)

    merger = _Merger()
    merger.add_all(trained, evaluated)
    for name in results | other_results:
        value = results.get(name) or merger.merged(other_results[name])
        chosen = merger.choice(value, other_results.get(name, value), "")
        merger.nodes.append(helper.make_node("Identity", [chosen], [name]))
    training.output.extend(value for value in evaluation.output if value.name not in results)
    known = {value.name for value in training.input}
    training.input.extend(value for value in evaluation.input if value.name not in known)
    graphs.replace_nodes(training, merger.nodes)
    graphs.prune(training, inputs)
    _sink_into_branches(training)
