"""Writes quickstart.onnx: a small GPT over bytes, with random weights and no loss."""

from pathlib import Path

import torch
from torch import nn

CONTEXT, WIDTH, HIDDEN, HEADS, LAYERS = 64, 96, 256, 3, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            part.reshape(batch, length, HEADS, WIDTH // HEADS).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).split(WIDTH, dim=2)
        )
        weights = (q @ k.transpose(2, 3) * (WIDTH // HEADS) ** -0.5 + mask).softmax(dim=-1)
        x = x + self.mix((weights @ v).transpose(1, 2).reshape(batch, length, WIDTH))
        return x + self.mlp(self.mlp_norm(x))


class ByteGPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        nn.init.normal_(self.bytes.weight, std=0.05)
        nn.init.normal_(self.positions.weight, std=0.05)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        places = torch.arange(input_ids.shape[1])
        is_past = places[None, :] <= places[:, None]
        mask = torch.where(is_past, 0.0, torch.finfo(torch.float32).min)
        x = self.bytes(input_ids) + self.positions(places)
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x) @ self.bytes.weight.T  # The head is tied to the embedding.


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.onnx.export(
        ByteGPT().train(),
        (torch.zeros(2, CONTEXT, dtype=torch.int64),),
        Path(__file__).with_name("quickstart.onnx"),
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in ("input_ids", "logits")},
        opset_version=17,
        dynamo=False,
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
    )
