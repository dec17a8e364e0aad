"""Measures how Onward's cost grows with a model's size, its data and the steps of a run.

    python bench/growth.py [CASE...] [--scales 1 10 100]

The models are thin, so that what Onward itself does is all that shows. Times are the processor's,
on one thread. A ratio near the scale's own is linear; one near its square is a fault.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import reduce
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH, TOKENS, STEPS = 4, 3, 101

# A child's peak starts from its parent's, so a small interpreter stands between it and this one.
MEASURE = """import os, sys
_, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
sys.exit(status != 0)"""


class Draft:
    """A model, and the size of its run."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.rows, self.tokens, self.steps = 2, TOKENS, STEPS
        self.random = np.random.default_rng(0)

    def input(self) -> str:
        self.inputs.append(f"x{len(self.inputs)}")
        return self.inputs[-1]

    def stored(self, array: object) -> str:
        self.weights.append(numpy_helper.from_array(np.array(array), f"w.{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape: int) -> str:
        return self.stored(self.random.normal(0, 0.3, shape).astype(np.float32))

    def op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        node = helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"])
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self.nodes.append(node)
        return node.output[0]

    def linear(self, x: str) -> str:
        return self.op("Add", self.op("MatMul", x, self.weight(WIDTH, WIDTH)), self.weight(WIDTH))

    def save(self, y: str, folder: Path) -> None:
        self.nodes.append(helper.make_node("ReduceMean", [y], ["loss"], keepdims=0))
        inputs = [floats(name, "batch", "tokens", WIDTH) for name in self.inputs]
        outputs = [floats(name) for name in ("loss", *self.outputs)]
        graph = helper.make_graph(self.nodes, "growth", inputs, outputs, self.weights)
        onnx.save(helper.make_model(graph, opset_imports=OPSETS), folder / "model.onnx")
        data = self.random.random((self.rows, self.tokens, WIDTH), np.float32)
        np.savez(folder / "data.npz", allow_pickle=False, **dict.fromkeys(self.inputs, data))


OPSETS = [helper.make_opsetid("", 20)]


def floats(name: str, *shape: str | int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape or None)


def layers(d: Draft, scale: int) -> str:
    """20 transformer blocks"""
    x = d.input()
    for _ in range(20 * scale):
        h = d.op("LayerNormalization", x, d.weight(WIDTH), d.weight(WIDTH))
        keys = d.op("Transpose", d.linear(h), perm=[0, 2, 1])
        scores = d.op("Softmax", d.op("MatMul", d.linear(h), keys))
        x = d.op("Add", x, d.linear(d.op("MatMul", scores, d.linear(h))))
        x = d.op("Add", x, d.linear(d.op("Gelu", d.linear(x))))
    return x


def chain(d: Draft, scale: int) -> str:
    """1,000 functions in a row"""
    return reduce(lambda x, _: d.op("Sin", x), range(1000 * scale), d.linear(d.input()))


def weights(d: Draft, scale: int) -> str:
    """300 weights, added in turn"""
    return reduce(lambda x, _: d.op("Add", x, d.weight(WIDTH)), range(300 * scale), d.input())


def inputs(d: Draft, scale: int) -> str:
    """300 inputs"""
    return d.linear(d.op("Sum", *(d.input() for _ in range(300 * scale))))


def outputs(d: Draft, scale: int) -> str:
    """300 outputs"""
    y = weights(d, scale)
    d.outputs = [node.output[0] for node in d.nodes]
    return y


def fan(d: Draft, scale: int) -> str:
    """200 readers of one value, joined"""
    x = d.linear(d.input())
    return d.op("Concat", *(d.linear(x) for _ in range(200 * scale)), axis=2)


def slices(d: Draft, scale: int) -> str:
    """200 slices of one weight"""
    table, x = d.weight(200 * scale, WIDTH), d.input()
    for i in range(200 * scale):
        x = d.op("Sin", d.op("Add", x, d.op("Slice", table, d.stored([i]), d.stored([i + 1]))))
    return x


def scan(d: Draft, scale: int) -> str:
    """a Scan of 80 trips"""
    d.tokens = 80 * scale
    nodes = [helper.make_node("Add", ["s", "e"], ["a"]), helper.make_node("Tanh", ["a"], ["t"])]
    body = helper.make_graph(nodes, "body", [floats("s"), floats("e")], [floats("t")])
    x = d.linear(d.input())
    return d.op("Scan", d.weight(WIDTH), x, body=body, num_scan_inputs=1, scan_input_axes=[1])


def lstm(d: Draft, scale: int) -> str:
    """an LSTM on 500 tokens"""
    d.tokens = 500 * scale
    gates = (d.weight(1, 4 * WIDTH, WIDTH) for _ in range(2))
    return d.op("LSTM", d.input(), *gates, hidden_size=WIDTH, layout=1)


def selections(d: Draft, scale: int) -> str:
    """100 selections by masks of the data"""
    x = d.op("Reshape", d.input(), d.stored([-1]))
    y = d.op("Mul", x, d.weight(1))
    masks = (d.op("Less", x, d.weight(1)) for _ in range(100 * scale))
    return d.op("Sum", *(d.op("ReduceSum", d.op("Compress", y, mask)) for mask in masks))


def rows(d: Draft, scale: int) -> str:
    """100,000 rows of data"""
    d.rows = 100_000 * scale
    return d.linear(d.input())


def steps(d: Draft, scale: int) -> str:
    """5,000 steps"""
    d.steps = 5000 * scale
    return d.linear(d.input())


Case = Callable[[Draft, int], str]
CASES: list[Case] = [layers, chain, weights, inputs, outputs, fan, slices, scan, lstm, selections]
CASES += [rows, steps]


def cost(*words: object) -> tuple[float, float]:
    """Seconds, and peak MiB."""
    command = [sys.executable, "-S", "-c", MEASURE, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"`onward {words[1]}` failed: {done.stderr}")
    seconds, peak = done.stdout.splitlines()[-1].split()
    return float(seconds), float(peak)


def measure(args: argparse.Namespace, case: Case, scale: int, folder: Path) -> list[float]:
    d = Draft()
    d.save(case(d, scale), folder)
    model = folder / "model.onnx"
    train = (args.onward, "train", model, "--data", folder / "data.npz", "--batch-size", 2)
    flags = ("--device", "cpu", "--threads", 1, "--lr", 1e-6, *args.flags.split())
    load, _ = cost(args.onward, "inspect", model)
    first, _ = cost(*train, *flags, "--steps", 1)
    whole, peak = cost(*train, *flags, "--steps", d.steps)
    return [1000 * load, 1000 * (first - load), 1000 * (whole - first), peak]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(case.__name__ for case in CASES))
    parser.add_argument("--onward", default="build/onward")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--flags", default="", help="more for `onward train`")
    args = parser.parse_args()
    print("| at scale 1 | load, ms | compile and first step, ms | later steps, ms | peak, MiB |")
    print("| --- " * 5 + "|")
    for case in CASES:
        if args.cases and case.__name__ not in args.cases:
            continue
        with tempfile.TemporaryDirectory() as folder:
            found = [measure(args, case, scale, Path(folder)) for scale in args.scales]
        cells = (" / ".join(f"{max(x, 0):.0f}" for x in xs) for xs in zip(*found, strict=True))
        print(f"| {case.__doc__} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
