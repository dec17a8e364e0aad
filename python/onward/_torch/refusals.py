"""A refusal has three lines: what cannot be exported, the model's line for it, and what to do."""

import itertools
import linecache
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import fx

from onward._library import Error

REWRITE = "Write that line with other operators, or train with onward.torch.Module."
LINE = "onward.line"  # The key of a captured node's annotation.
_CALLERS = ("_torch/calling.py", "_torch/translation.py")
_NOT_THE_MODELS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/", "<")


class Refusal(Error):
    """One that is not final may go away if fewer axes are dynamic."""

    def __init__(
        self, what: str, where: str, advice: str = REWRITE, *, is_final: bool = True
    ) -> None:
        self.what, self.is_final = first_line(what), is_final
        lines = [f"cannot export {self.what}", f"at {where}" if where else "", advice]
        super().__init__("\n  ".join(filter(None, lines)), "unsupported")


def first_line(problem: object) -> str:
    return next(iter(str(problem).strip().splitlines()), type(problem).__name__)[:400]


def _described(path: str, number: int | None) -> str:
    return f"{Path(path).name}:{number}: {linecache.getline(path, number or 0).strip()}"


def line_among(places: Iterable[tuple[str, int | None]]) -> str:
    """The first of these files and line numbers that is the model's, or nothing."""
    return next((_described(*x) for x in places if not x[0].startswith(_NOT_THE_MODELS)), "")


def line_of_caller() -> str:
    """Within the module that is being run, if it is not PyTorch's own."""
    places = ((frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(None))
    return line_among(itertools.takewhile(lambda x: not x[0].endswith(_CALLERS), places))


def line_of_node(node: fx.Node) -> str:
    """One that PyTorch has made by itself takes the line of the last before it that has any."""
    while LINE not in node.meta.get("custom", {}) and node.op != "placeholder":
        node = node.prev
    return str(node.meta.get("custom", {}).get(LINE, ""))


def line_of_error(error: BaseException) -> str:
    """An error in a captured graph quotes the stack of the node that it was running."""
    quoted = [(x, int(n)) for x, n in re.findall(r'File "(.*)", line (\d+), in ', str(error))]
    own = [(x.filename, x.lineno) for x in traceback.extract_tb(error.__traceback__)]
    return line_among(reversed([*quoted, *own]))
