"""PyTorch's side of ranks.py: the models, with random weights, and their two stages, cut by hand.

python ranks_peer.py prepare FOLDER ROWS
mpirun -n 2 python ranks_peer.py train FOLDER STEPS
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

MICRO_BATCHES = 8
TOKENS = {"bert": 128, "distilgpt2": 256}


class Front(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden: Tensor = self.layers(input_ids=input_ids).last_hidden_state
        return hidden


class FirstToken(nn.Module):
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden[:, 0]


def halves(name: str) -> tuple[nn.Module, nn.Module]:
    """Each has about half of the multiplications. GPT-2's head alone is as much as its layers."""
    torch.manual_seed(0)
    if name == "distilgpt2":
        gpt: Any = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, use_cache=False))
        return Front(gpt.transformer).train(), gpt.lm_head
    bert: Any = hf.BertForSequenceClassification(hf.BertConfig())
    layers, pooler = list(bert.bert.encoder.layer), bert.bert.pooler
    bert.bert.encoder.layer, bert.bert.pooler = nn.ModuleList(layers[:6]), None
    back = nn.Sequential(*layers[6:], FirstToken(), pooler.dense, nn.Tanh(), bert.classifier)
    return Front(bert.bert).train(), back.train()


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


class Whole(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.front, self.back = halves(name)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        return loss_of(self.back(self.front(input_ids)), labels)


def prepare(folder: Path, rows: int) -> None:
    import onward

    model = Whole(folder.name)
    ids = torch.randint(1000, 30000, (rows, TOKENS[folder.name]))
    labels = torch.randint(2, (rows,)) if folder.name == "bert" else ids.roll(-1, 1)
    folder.mkdir(parents=True, exist_ok=True)
    example = {
        "input_ids": ids[:2, :8],
        "labels": labels[:2, :8] if labels.ndim > 1 else labels[:2],
    }
    onward.export(model, example, folder / "model.onnx")
    save_file({"input_ids": ids, "labels": labels}, folder / "data.safetensors")


def clip(parameters: list[Any], counted: list[Any]) -> None:
    square = nn.utils.get_total_norm([p.grad for p in counted]).square().reshape(1)
    dist.all_reduce(square)
    nn.utils.clip_grads_with_norm_(parameters, 1, square.sqrt()[0])


def train(folder: Path, steps: int) -> None:
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    torch.set_num_threads(1)
    meeting = f"file://{folder}/meeting-{os.getppid()}"
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    both = halves(folder.name)
    module = both[rank]
    tied = [p for p in both[0].parameters() if any(p is q for q in both[1].parameters())]
    del both
    parameters = list(module.parameters())
    counted = [p for p in parameters if rank == 0 or all(p is not q for q in tied)]
    stage = PipelineStage(module, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=loss_of)
    optimizer = torch.optim.AdamW(parameters, lr=2e-5, fused=True)
    data = load_file(folder / "data.safetensors")
    for step in range(steps):
        if rank == 0:
            schedule.step(data["input_ids"])
        else:
            schedule.step(target=data["labels"], return_outputs=False)
        for weight in tied:
            dist.all_reduce(weight.grad)
        clip(parameters, counted)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(json.dumps({"step": step + 1}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    {"prepare": prepare, "train": train}[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
