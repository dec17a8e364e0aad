"""Walks and tidies ONNX graphs. A node's doc_string is the line of the model that made it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import helper

OPSET = 20
BOOL, INT64 = onnx.TensorProto.BOOL, onnx.TensorProto.INT64
FLOAT, DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
NOTE_KEY, NOTE_VERSION = "onward.training", 2
# The notes on single nodes, which docs/files.md describes. The last moves to the training note.
MODE, UPDATES, REQUIRES = "onward.mode", "onward.updates", "onward.requires"
TRAINS, DETACHED = "onward.trains", "onward.detached"


def subgraphs_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in subgraphs_of(node):
            yield from nodes_of(subgraph)


def reads_of(node: onnx.NodeProto) -> Iterator[str]:
    """With all that the graphs within it read."""
    yield from filter(None, node.input)
    for subgraph in subgraphs_of(node):
        yield from (value.name for value in subgraph.output)
        for inner in subgraph.node:
            yield from reads_of(inner)


def draws(node: onnx.NodeProto) -> bool:
    return node.op_type in ("RandomUniformLike", "RandomNormalLike")


def is_marked(node: onnx.NodeProto, key: str) -> bool:
    return any(entry.key == key for entry in node.metadata_props)


def marked(node: onnx.NodeProto, key: str, text: str = "1") -> onnx.NodeProto:
    node.metadata_props.add(key=key, value=text)
    return node


def constant(name: str, value: object, dtype: int = INT64) -> onnx.NodeProto:
    """A scalar, or a vector for a list."""
    is_list = isinstance(value, list)
    values = value if isinstance(value, list) else [value]
    tensor = helper.make_tensor("", dtype, [len(values)] * is_list, values)
    return helper.make_node("Constant", [], [name], value=tensor)


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    listed = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(listed.node)


def rename(graph: onnx.GraphProto, new_names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output):
        value.name = new_names.get(value.name, value.name)
    for node in graph.node:
        rename_in(node, new_names)


def rename_in(node: onnx.NodeProto, new_names: Mapping[str, str]) -> None:
    node.input[:] = [new_names.get(name, name) for name in node.input]
    node.output[:] = [new_names.get(name, name) for name in node.output]
    for subgraph in subgraphs_of(node):
        rename(subgraph, new_names)


def needed_for(graph: onnx.GraphProto, names: Iterable[str]) -> set[str]:
    needed = set(names)
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(reads_of(node))
    return needed


def prune(graph: onnx.GraphProto, kept_inputs: Iterable[str]) -> None:
    """The update of a buffer stays only if something that stays reads that buffer."""
    roots = {value.name for value in graph.output}
    roots |= {node.output[0] for node in graph.node if is_marked(node, REQUIRES)}
    updates = {node.output[0]: node.input[1] for node in graph.node if is_marked(node, UPDATES)}
    needed = needed_for(graph, roots)
    while more := {name for name, buffer in updates.items() if buffer in needed} - needed:
        needed = needed_for(graph, needed | more)
    replace_nodes(graph, (node for node in graph.node if not needed.isdisjoint(node.output)))
    needed.update(kept_inputs)
    for place in reversed(range(len(graph.input))):
        if graph.input[place].name not in needed:
            del graph.input[place]


def name_by_module(graph: onnx.GraphProto) -> None:
    """Makes /blocks.0/fc/MatMul of a node whose name is /blocks.0/fc, and names its results."""
    counts: Counter[str] = Counter()
    own = {value.name for value in (*graph.input, *graph.output)} | {""}
    new_names: dict[str, str] = {}
    for node in nodes_of(graph):
        name = f"{node.name}/{node.op_type}"
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1
        new_names |= {
            x: f"{node.name}_output_{i}" for i, x in enumerate(node.output) if x not in own
        }
    rename(graph, new_names)


def add_note(model: onnx.ModelProto) -> None:
    detached = [node for node in nodes_of(model.graph) if is_marked(node, DETACHED)]
    for node in detached:
        del node.metadata_props[:]
    note = {"version": NOTE_VERSION, "buffers": [], "frozen": [], "ties": {}}
    note["detached"] = [node.output[0] for node in detached]
    model.metadata_props.add(key=NOTE_KEY, value=json.dumps(note))


def add_to_note(model: onnx.ModelProto, **entries: object) -> None:
    note = next(entry for entry in model.metadata_props if entry.key == NOTE_KEY)
    note.value = json.dumps(json.loads(note.value) | entries)
