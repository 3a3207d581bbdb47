"""The video tokenizer in lean PyTorch: the peer of `video_throughput.py`, and the reference of a test.

Its weights have Stoker's names. With --weights it computes one batch and saves what came out; without, it trains.
"""

import argparse
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def sinusoids(length, width):
    angles = torch.arange(length)[:, None] * torch.exp(torch.arange(0, width, 2) * -np.log(10_000) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def rotations(patches, heads, width):
    """The turns of each patch of a square frame, and the offsets of the queries and of the keys."""
    side, frequencies = round(patches**0.5), torch.logspace(np.log10(1.5), np.log10(0.3), width // 4)

    def angles(places):
        return (frequencies[:, None] * torch.tensor(places)[:, None]).flatten(1)

    own = angles([divmod(patch, side) for patch in range(patches)])
    ways = angles([(0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1)][:heads])[:, None]
    level = 6 / width**0.25 * torch.tensor([1.0, 0.0]).repeat_interleave(width // 2)
    return (own.cos(), own.sin()), turned(level, ways.cos(), ways.sin()), level


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, width, heads, length, causal):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads, self.causal = heads, causal
        self.positions = sinusoids(length, width) if causal else 0
        if not causal:
            self.turns, self.to_neighbours, self.level = rotations(length, heads, width // heads)

    def forward(self, x):
        rows = x.flatten(0, 1)
        q, k, v = self.qkv(self.norm(rows + self.positions)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if not self.causal:
            q, k = turned(q + self.to_neighbours, *self.turns), turned(k + self.level, *self.turns)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2)).view(x.shape)


class Block(nn.Module):
    def __init__(self, width, heads, frames, patches):
        super().__init__()
        self.space, self.time = Attention(width, heads, patches, False), Attention(width, heads, frames, True)
        self.mlp_norm, self.up = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        x = x + self.space(x)
        x = x + self.time(x.transpose(1, 2)).transpose(1, 2)
        return x + F.gelu(self.up(self.mlp_norm(x)), approximate="tanh")


class Side(nn.Module):
    def __init__(self, inputs, outputs, args):
        super().__init__()
        self.input_norm, self.input = nn.LayerNorm(inputs), nn.Linear(inputs, args.width)
        self.stream_norm, self.output = nn.LayerNorm(args.width), nn.Linear(args.width, outputs)
        shape = args.width, args.heads, args.frames, (args.size // 4) ** 2
        self.blocks = nn.Sequential(*(Block(*shape) for _ in range(args.layers)))

    def forward(self, x):
        x = self.input(x * self.input_norm.weight + self.input_norm.bias)
        return self.output(self.blocks(x * self.stream_norm.weight + self.stream_norm.bias))


class Tokenizer(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.encoder, self.decoder = Side(48, 32, args), Side(32, 48, args)
        self.quantizer = nn.ParameterDict({"codebook": torch.randn(1024, 32) / 32**0.5})

    def forward(self, clips):
        patches = clips.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 1, 2, 3, 5, 6, 4).flatten(4).flatten(2, 3) / 255
        x, codebook = (
            F.normalize(self.encoder(2 * patches - 1), dim=-1),
            F.normalize(self.quantizer["codebook"], dim=-1),
        )
        indices = (x.detach() @ codebook.detach().T).argmax(-1)
        codes = codebook[indices]
        made = self.decoder(x + (codes - x).detach()).sigmoid()
        return F.mse_loss(made, patches) + F.mse_loss(codes, x.detach()) + 0.25 * F.mse_loss(x, codes.detach()), indices


def one_batch(model, clips, weights, output):
    def transposed(name, array):
        return array.T if name.endswith(".weight") and array.ndim == 2 else array

    model.load_state_dict({name: torch.tensor(transposed(name, array)) for name, array in np.load(weights).items()})
    loss, indices = model(clips)
    loss.backward()
    grads = {name: transposed(name, weight.grad.numpy()) for name, weight in model.named_parameters()}
    np.savez(output, loss=loss.item(), indices=indices.numpy(), **grads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames_file", help=".npy of [frames, size, size, 3]")
    parser.add_argument("output")
    for name, default in {"layers": 8, "heads": 8, "width": 64, "frames": 8, "size": 64, "batch": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--weights")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    model, frames = Tokenizer(args), torch.tensor(np.load(args.frames_file))
    if args.weights:
        return one_batch(model, frames.view(-1, args.frames, *frames.shape[1:]), args.weights, args.output)
    optimizer, forward = (
        torch.optim.AdamW(model.parameters(), fused=True),
        torch.compile(model) if args.compile else model,
    )
    with open(args.output, "w", buffering=1) as log:  # noqa: PTH123
        while True:
            starts = torch.randint(len(frames) - args.frames + 1, (args.batch, 1))
            loss, _ = forward(frames[starts + torch.arange(args.frames)])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            print(time.time(), loss.item(), file=log)


if __name__ == "__main__":
    main()
