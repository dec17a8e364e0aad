"""A user's program, with NumPy alone: trains model.onnx and saves tuned.onnx."""

import numpy as np

import onward

tokens = np.fromfile("tokens.safetensors", np.uint8)[-4096:].reshape(-1, 8, 32)
with onward.Trainer("model.onnx", loss="causal-lm", device="cpu") as trainer:
    trainer.fit([{"input_ids": rows, "labels": rows} for rows in tokens])
    trainer.export("tuned.onnx")
