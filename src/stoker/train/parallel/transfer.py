"""Between the host and this process's devices. A process handles only the shards that its own devices hold."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from stoker.train.parallel.placement import Placement, State, shardings
from stoker.train.parallel.places import Place
from stoker.train.pieces import Blanks, Box, Piece, joined_copies


class Landing(Blanks):
    """Host memory for this process's shards of a tree of places. Fill it, then take the `arrays`."""

    def __init__(self, places: Any) -> None:
        self._places = places
        self._shards: list[dict[Box, NDArray[Any]]] = []
        pieces: list[Piece] = []
        for place in jax.tree.leaves(places):
            boxes = map(place.box_of, place.sharding.addressable_devices_indices_map(place.shape).values())
            self._shards.append({box: np.zeros([b - a for a, b in box], place.dtype) for box in set(boxes)})
            pieces += [piece for box, shard in self._shards[-1].items() for piece in place.pieces(box, shard)]
        super().__init__(pieces)

    def arrays(self) -> Any:
        self._pieces.clear()
        shards = self._shards  # each is let go once it is on its devices

        def on_devices(place: Place) -> jax.Array:
            own = shards.pop(0)
            return jax.make_array_from_callback(place.shape, place.sharding, lambda at: own[place.box_of(at or ())])

        return jax.tree.map(on_devices, self._places)


def new_state(placement: Placement, weights: Iterable[tuple[str, NDArray[Any]]]) -> State:
    landing = Landing(placement.model)
    for name, array in weights:
        landing.fill(Piece.whole(name, array))
    model = landing.arrays()
    create = jax.jit(placement.new_optimizer, out_shardings=shardings(placement.state.optimizer))
    return State(model, create(model))  # one compile, and not one for each shape


def _pieces_to_save(place: Place, array: jax.Array) -> Iterator[Piece]:
    holders: defaultdict[Box, set[int]] = defaultdict(set)
    device: Any
    for device, index in place.sharding.devices_indices_map(place.shape).items():
        holders[place.box_of(index)].add(device.process_index)
    turn = zlib.crc32(place.names[0].encode())  # replicas take turns, so that all of them write and upload
    for box, shard in {place.box_of(shard.index): shard for shard in array.addressable_shards}.items():
        if sorted(holders[box])[turn % len(holders[box])] == jax.process_index():
            yield from place.pieces(box, np.asarray(shard.data))


def own_pieces(places: Any, tree: Any) -> list[Piece]:
    """This process's part of a checkpoint, in copies: on a CPU, the next step would overwrite a view."""
    pairs = list(zip(jax.tree.leaves(places), jax.tree.leaves(tree), strict=True))
    if jax.process_count() == 1:
        jax.copy_to_host_async(tree)
    return [piece for place, array in pairs for piece in joined_copies(_pieces_to_save(place, array))]


def whole_model(placement: Placement, model: Any) -> Any:
    """On one device of this process. All processes must ask together."""
    if placement.config.mesh.replica_size > 1:
        model = jax.jit(lambda same: same, out_shardings=placement.everywhere)(model)
    return jax.device_put(placement.plain(jax.tree.map(lambda array: np.asarray(array.addressable_data(0)), model)))
