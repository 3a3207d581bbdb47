"""A training step on a mesh of this process's virtual devices, and what its compiled program does."""

import math
import re
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from stoker.train import hardware
from stoker.train.config.loading import load_config
from stoker.train.models.compute import Compute
from stoker.train.models.gpt import GPT
from stoker.train.models.weights import abstract_model, drawn, filled, named
from stoker.train.parallel import transfer
from stoker.train.parallel.meshes import resolved_mesh
from stoker.train.parallel.placement import Placement
from stoker.train.step import Programs
from stoker.train.tasks.registry import task_for

_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|reduce-scatter|collective-permute|all-to-all)\(")


def on_mesh(config, mesh=""):
    """`mesh` is like "tensor=2 pipeline=2". It gets no more devices than it names."""
    sizes = {"data": 1} | {axis: int(size) for axis, size in re.findall(r"(\w+)=(\d+)", mesh)}
    config = config.model_copy(update={"mesh": config.mesh.model_copy(update=sizes)})
    return config.model_copy(update={"mesh": resolved_mesh(config, config.mesh.size, use_all=True)})


def small_config(*settings, mesh=""):
    shape = ["model.layers=2", "model.width=32", "model.context=16", "model.vocab=251", "batch=32", "precision=fp32"]
    return on_mesh(load_config("tiny", [*shape, *settings]), mesh)


def new_gpt(config):
    create = partial(GPT, config=config)
    return filled(abstract_model(create), dict(drawn(create, seed=0)))


def roughened(config):
    """A model with no zeros or ones among its weights."""
    rng, task = np.random.default_rng(0), task_for(config)
    weights = {name: w + rng.normal(0, 0.05, w.shape).astype("f") for name, w in drawn(task.create, 0)}
    return jax.device_put(filled(task.abstract(), weights))


class Collective(NamedTuple):
    kind: str
    shapes: list  # of its results, without axes of 1

    @property
    def size(self):
        return sum(map(math.prod, self.shapes))


def collectives(executable):
    return [
        Collective(
            kind, [tuple(int(n) for n in re.findall(r"\d+", one) if n != "1") for one in re.findall(r"\[(.*?)\]", made)]
        )
        for made, kind in _COLLECTIVE.findall(executable.as_text())
    ]


class Stepper:
    def __init__(self, config, model=None, platform="cpu"):
        """Another `platform` gets its programs, which then run on the CPU."""
        compute = hardware.compute_for(config) if platform == "cpu" else Compute(config.precision, platform)
        self.config, self.placement = config, Placement(config, jax.devices())
        self.programs = Programs(self.placement, compute)
        self.state = transfer.new_state(
            self.placement, named(jax.device_get(model)).items() if model else self.placement.task.drawn()
        )

    def gradients(self, batch, step=1):
        return self.programs.gradient_step(self.state.model, batch, np.int32(step))

    def update(self, halfway, step=1):
        self.state, readings = self.programs.update_step(
            self.state, *halfway, np.int32(step), self.programs.stop_votes(0), self.programs.recent()
        )
        return readings.as_dict()

    def plain(self, halfway):
        grads, scores = jax.device_get(halfway)
        return named(self.placement.plain(self.placement.replicas_mean(grads) if scores["loss"].ndim else grads))

    def stored(self):
        return {piece.name: piece.array for piece in transfer.own_pieces(self.placement.state, self.state)}
