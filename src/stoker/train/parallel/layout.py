"""A model's layout on the devices of one replica. `Placement.on_replicas` adds the `data` axis around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from stoker.train.models.layout import Layout, Product, RunBlock
from stoker.train.parallel import axes
from stoker.train.parallel.axes import AnyMesh, Axes
from stoker.train.parallel.linear import ShardedLinear
from stoker.train.parallel.pipeline import through_stages

_NEVER = -1e30  # the logit of a row that only pads the table


@dataclass(frozen=True)
class MeshLayout(Layout):
    mesh: AnyMesh
    in_flight: int
    bf16: bool

    def _held(self, array: jax.Array, *dimensions: Axes) -> jax.Array:
        sharding = NamedSharding(self.mesh, axes.spec(self.mesh, dimensions))
        held: jax.Array = jax.lax.with_sharding_constraint(array, sharding)
        return held

    @property
    def _divides_layers(self) -> bool:
        return bool(axes.present(self.mesh, ("fsdp", "w", "tensor")))

    def in_rounds(self, batch: jax.Array, rounds: int) -> jax.Array:
        parts = batch.reshape(axes.ways(self.mesh, axes.SEQUENCES), rounds, -1, *batch.shape[1:])
        return self._held(parts.swapaxes(0, 1).reshape(rounds, -1, *batch.shape[1:]), (), axes.SEQUENCES)

    def lookup(self, table: jax.Array, tokens: jax.Array) -> jax.Array:
        found = self._held(table, axes.VOCAB, ())[self._held(tokens, axes.SEQUENCES)]
        return self._held(self._held(found, axes.SEQUENCES), axes.SEQUENCES, (), axes.STREAM[1])

    def widen(self, x: jax.Array, weights: Sequence[jax.Array], product: Product) -> list[jax.Array]:
        if not self._divides_layers:
            return super().widen(x, weights, product)
        return ShardedLinear(self.mesh, True, product, self.bf16)(x, weights)

    def narrow(self, x: jax.Array, weight: jax.Array, product: Product) -> jax.Array:
        if not self._divides_layers:
            return super().narrow(x, weight, product)
        return ShardedLinear(self.mesh, False, product, self.bf16)(x, [weight])[0]

    def parts(self, y: jax.Array, count: int) -> list[jax.Array]:
        return [y[:, part] for part in range(count)] if y.ndim == 3 else super().parts(y, count)

    def per_head(self, kernel: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        own = axes.spec(self.mesh, axes.WIDE)
        mixed: jax.Array = jax.shard_map(kernel, mesh=self.mesh, in_specs=own, out_specs=own, check_vma=False)(*arrays)
        return mixed

    def through(self, run: RunBlock, blocks: Sequence[object], x: jax.Array, keys: jax.Array | None) -> jax.Array:
        def held_run(block: object, x: jax.Array, key: jax.Array | None, layer: object) -> jax.Array:
            return self._held(run(block, x, key, layer), *axes.STREAM)

        x = self._held(x, *axes.STREAM)
        if self.mesh.shape["pipeline"] == 1:
            return super().through(held_run, blocks, x, keys)
        return self._held(through_stages(self.mesh, self.in_flight, held_run, blocks, x, keys), *axes.STREAM)

    def logits(self, x: jax.Array, table: jax.Array, vocab: int, product: Product) -> jax.Array:
        rows = (*axes.SEQUENCES, "pipeline")  # the stages share this work, which is no stage's own
        x, table = self._held(x, rows, ()), self._held(table, axes.VOCAB, ())
        logits = self._held(super().logits(x, table, vocab, product), rows, axes.VOCAB)
        return logits if len(table) == vocab else jnp.where(jnp.arange(len(table)) < vocab, logits, _NEVER)
