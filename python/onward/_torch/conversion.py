"""Turns a captured program into an ONNX graph whose weights are inputs."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper
from onnxscript import version_converter
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.onnx._internal.exporter import _core, _fx_passes

from onward._torch import graphs
from onward._torch.axes import Shapes
from onward._torch.capture import OWNER, quietly
from onward._torch.operators import REGISTRY
from onward._torch.primitives import FUNCTIONS, ops
from onward._torch.refusals import Refusal, first_line, line_of_node

# ruff: noqa: ANN401


def _add_call(graph: fx.Graph, target: Any, args: tuple[Any, ...], like: fx.Node) -> None:
    with graph.inserting_before(graph.output_node()):
        graph.call_function(target, args).meta.update(like.meta)


def _note_writes(program: ExportedProgram) -> None:
    """Only a buffer's can be kept."""
    nodes, signature = {node.name: node for node in program.graph.nodes}, program.graph_signature
    buffers = {name: nodes[x] for x, name in signature.inputs_to_buffers.items()}
    for spec in signature.output_specs:
        value = nodes.get(spec.arg.name)
        if spec.kind == OutputKind.BUFFER_MUTATION:
            _add_call(program.graph, ops.update.default, (value, buffers[spec.target]), value)
        elif spec.kind == OutputKind.PARAMETER_MUTATION:
            what = (
                f"a forward pass that writes to the parameter {spec.target.removeprefix(OWNER)!r}"
            )
            raise Refusal(
                what, line_of_node(value), "Leave changes of parameters to the optimizer."
            )


def _in_onnx(program: ExportedProgram) -> ir.Model:
    _fx_passes.remove_assertion_nodes(program.graph_module)
    program.graph.eliminate_dead_code()
    try:
        _fx_passes.insert_type_promotion_nodes(program.graph_module)
        _note_writes(program)
        for module in program.graph_module.modules():
            for node in module.graph.nodes:  # The exporter copies this to the ONNX nodes.
                node.meta["stack_trace"] = line_of_node(node)
        return _core._exported_program_to_onnx_program(program, registry=REGISTRY).model
    except RuntimeError as error:  # Each pass names the node that it was at.
        name = re.search(r"%(\w+)", str(error))
        nodes = (x for x in program.graph.nodes if name and x.name == name[1])
        node = next(nodes, program.graph.output_node())
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        why = f", as {first_line(cause)}" if REGISTRY.is_registered(node.target) else ""
        raise Refusal(
            f"the operator {node.meta.get('original_aten', node.target)}{why}",
            line_of_node(node),
            is_final=not why,
        ) from error


def _scope_of(node: onnx.NodeProto, notes: Mapping[str, str]) -> str:
    """Such as /blocks.0/fc for the module blocks.0.fc."""
    scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
    path = next((x for x in reversed(scopes) if x.startswith(OWNER)), "").removeprefix(OWNER)
    return re.sub(r"\.(?!\d)", "/", f"/{path}") if path else ""


def _tidy(graph: onnx.GraphProto) -> None:
    """PyTorch's notes hold paths of this machine, and shapes that hold only for the example."""
    del graph.value_info[:], graph.metadata_props[:]
    for value in (*graph.input, *graph.output):
        del value.metadata_props[:]
    for node in graph.node:
        notes = {entry.key: entry.value for entry in node.metadata_props}
        node.name = _scope_of(node, notes)
        node.doc_string = notes.get("pkg.torch.onnx.stack_trace", "")
        del node.metadata_props[:]
        for key in (key for key in notes if key.startswith("onward.")):
            graphs.marked(node, key, notes[key])
        for subgraph in graphs.subgraphs_of(node):
            _tidy(subgraph)


def _weights_as_inputs(graph: ir.Graph, weights: Mapping[str, str]) -> None:
    """What is no part of the state_dict, such as a table of angles, becomes a Constant."""
    for name, value in list(graph.initializers.items()):
        del graph.initializers[name]
        if name.removeprefix(OWNER) in weights:
            value.const_value = None
            graph.inputs.append(value)
        elif value.uses() or value.is_graph_output():
            node = ir.node("Constant", [], {"value": value.const_value})
            graph.insert_before(graph[0], node)
            value.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)


def finish(model: onnx.ModelProto, shapes: Shapes) -> None:
    """Once the graph has all its nodes."""
    shapes.declare(model.graph)
    shapes.require(model.graph)
    graphs.name_by_module(model.graph)
    graphs.add_note(model)
    called = {(node.domain, node.op_type) for node in graphs.nodes_of(model.graph)}
    model.functions.extend(x for x in FUNCTIONS.values() if (x.domain, x.name) in called)


def convert(
    program: ExportedProgram,
    inputs: Sequence[str],
    outputs: Sequence[str],
    weights: Mapping[str, str],
) -> onnx.ModelProto:
    """`weights` gives the name in the file for each in the state_dict. Tied ones have the same."""
    with quietly():
        model = _in_onnx(program)
        _weights_as_inputs(model.graph, weights)
        for node in model.graph:  # Or else they would be removed as unused.
            if graphs.UPDATES in node.metadata_props or graphs.REQUIRES in node.metadata_props:
                model.graph.outputs.append(node.outputs[0])
        version_converter.convert_version(model, graphs.OPSET)
        proto = ir.to_proto(model)
    graph = proto.graph
    del graph.output[len(outputs) :]
    _tidy(graph)

    own = dict(zip((value.name for value in graph.input), inputs, strict=False))
    own |= {OWNER + name: first for name, first in weights.items()}
    made = {name for node in graphs.nodes_of(graph) for name in node.output if name}
    graphs.rename(graph, {name: f"/{name}" for name in made} | own)
    distinct = onnx.GraphProto(input=list({value.name: value for value in graph.input}.values()))
    del graph.input[:]
    graph.input.extend(distinct.input)
    for value, name in zip(graph.output, outputs, strict=True):
        graph.node.append(helper.make_node("Identity", [value.name], [name]))
        value.name = name
        for size in value.type.tensor_type.shape.dim:
            size.ClearField("dim_param")
    return proto
