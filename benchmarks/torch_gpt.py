"""The peer: a lean PyTorch GPT-2 with fused attention and fused AdamW, and its whole training loop.

`throughput.py` and `time_to_loss.py` start it. It needs only torch and NumPy, so it can have its own environment.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

VOCAB = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor, gelu: str) -> torch.Tensor:
        batch, length, width = x.shape
        parts = self.qkv(self.norm1(x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate=gelu))


class GPT(nn.Module):
    def __init__(self, layers: int, heads: int, width: int, context: int, gelu: str) -> None:
        super().__init__()
        self.gelu = gelu
        self.tokens, self.positions = nn.Embedding(VOCAB, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.tokens(inputs) + self.positions.weight
        for block in self.blocks:
            x = block(x, self.gelu)
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def tuned_rate(peak: float, step: int, steps: int) -> float:
    """The schedule of the `tiny` preset."""
    return peak * min(step / 100, 1, 0.01 + 0.99 * (steps - step) / (0.6 * steps))


def initialise_as_gpt2(model: GPT) -> None:
    for name, weight in model.named_parameters():
        if name.endswith(("out.weight", "down.weight")):
            nn.init.normal_(weight, std=0.02 / math.sqrt(2 * len(model.blocks)))
        elif name.endswith("bias"):
            nn.init.zeros_(weight)


@torch.no_grad()
def held_out_loss(model: GPT, text: np.ndarray, context: int) -> float:
    starts = np.arange(0, len(text) - context, context)
    windows = torch.from_numpy(text[starts[:, None] + np.arange(context + 1)].astype(np.int64))
    return sum(model(part[:, :-1], part[:, 1:]).item() * len(part) for part in windows.split(32)) / len(windows)


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    text = np.memmap(args.text, dtype=np.uint8, mode="r")
    model = GPT(args.layers, args.heads, args.width, args.context, args.gelu)
    if args.tuned:
        initialise_as_gpt2(model)
        text, held_out = np.split(text, [int(len(text) * 0.9)])
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w.dim() == 2], "weight_decay": 0.1},
        {"params": [w for w in weights if w.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    forward = torch.compile(model) if args.compile else model
    rng = np.random.default_rng(args.seed)
    window = np.arange(args.context + 1)
    if args.tuned:  # as in Stoker, an epoch visits each window once, which learns faster than drawing at random
        count = len(text) // args.context - 2
        epochs = range(args.steps * args.batch // count + 1)
        order = np.concatenate([rng.permutation(count) * args.context + rng.integers(args.context) for _ in epochs])
    with Path(args.log).open("w") as log:
        for step in range(args.steps):
            starts = rng.integers(len(text) - args.context, size=args.batch)
            rate = 5e-4 * (1 + math.cos(math.pi * step / args.steps))
            if args.tuned:
                starts, rate = order[step * args.batch :][: args.batch], tuned_rate(args.tuned, step + 1, args.steps)
            tokens = torch.from_numpy(text[starts[:, None] + window].astype(np.int64))
            for group in optimizer.param_groups:
                group["lr"] = rate
            with torch.autocast("cpu", torch.bfloat16, enabled=args.precision == "bf16"):
                loss = forward(tokens[:, :-1], tokens[:, 1:])
            loss.backward()
            norm = nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
            print(time.time(), step, loss.item(), norm.item(), file=log, flush=True)
    if args.tuned:
        loss = held_out_loss(model, held_out, args.context)
        print(time.time(), loss)


def matmul_peak(precisions: list[str]) -> dict[str, float]:
    """The best TFLOP/s of a few square products, for each precision."""
    peaks = {}
    for name in precisions:
        dtype = torch.bfloat16 if name == "bf16" else torch.float32
        best = 0.0
        for size in (1024, 2048):
            a = torch.randn(size, size).to(dtype)
            for _ in range(12):
                start = time.perf_counter()
                a @ a
                best = max(best, 2 * size**3 / (time.perf_counter() - start))
        peaks[name] = best / 1e12
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matmul-peak", nargs="+", metavar="PRECISION")
    parser.add_argument("--text")
    parser.add_argument("--log")
    for name in ("layers", "heads", "width", "context", "batch", "steps"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--gelu", choices=["tanh", "none"], default="none", help="'none' is the exact GELU")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tuned", type=float, metavar="RATE", help="Train as the tiny preset does, and evaluate.")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    if args.matmul_peak:
        print(json.dumps(matmul_peak(args.matmul_peak)))
    else:
        train(args)


if __name__ == "__main__":
    main()
