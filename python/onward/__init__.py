"""Trains the ONNX file that PyTorch exports. Only `export` and `onward.torch` need PyTorch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from onward import _library
from onward._export import export
from onward._library import Error, Notice
from onward._options import Options
from onward._trainer import Evaluation, Step, Trainer

__all__ = ["Error", "Evaluation", "Notice", "Options", "Step", "Trainer", "export"]

if TYPE_CHECKING:
    from onward import torch as torch

    __version__: str
else:

    def __getattr__(name: str) -> ModuleType | str:
        if name == "torch":
            return importlib.import_module("onward.torch")
        if name == "__version__":
            return _library.library().ow_version().decode()
        raise AttributeError(f"module 'onward' has no attribute {name!r}")
