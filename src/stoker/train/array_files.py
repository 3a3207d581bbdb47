"""A folder of named arrays, in two ways: Orbax's for one process, and safetensors for each of several.

Orbax writes host arrays only on a job's first process, and arrays on devices only to a folder that all hosts share.
"""

import functools
import logging
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]

_FILE_BYTES = 64 << 20  # so that a large folder goes to a bucket as many objects, side by side


@functools.cache
def _orbax() -> Any:
    import orbax.checkpoint  # takes seconds, so only when needed

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # each fault that it logs it also raises
    show = sys.unraisablehook

    def unless_an_echo(unraisable: Any) -> None:
        # After a fault, which is reported, TensorStore's other reads and writes call back into Orbax's closed loop.
        if not (unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"):
            show(unraisable)

    sys.unraisablehook = unless_an_echo
    return orbax.checkpoint


def _checkpointer() -> Any:
    """One that waits for no other process, since each reads for itself."""
    ocp, me = _orbax(), jax.process_index()
    alone = {"multiprocessing_options": ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})}
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, **alone)  # weights hardly shrink
    return ocp.Checkpointer(handler, **alone)


def write_orbax(folder: Path, arrays: Arrays) -> None:
    with _checkpointer() as writer:
        writer.save(folder, args=_orbax().args.PyTreeSave(dict(arrays), ocdbt_target_data_file_size=_FILE_BYTES))


def read_orbax(folder: Path, names: Collection[str]) -> Arrays:
    ocp = _orbax()
    arguments = ocp.args.PyTreeRestore(
        item=dict.fromkeys(names, 0),
        restore_args={name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names},
        partial_restore=True,
    )
    with _checkpointer() as reader:
        arrays: Arrays = reader.restore(folder.absolute(), arguments)
    return arrays


def write_safetensors(folder: Path, arrays: Arrays) -> None:
    files: list[dict[str, NDArray[Any]]] = []
    room = 0
    for name, array in arrays.items():
        if not files or array.nbytes > room:
            files.append({})
            room = _FILE_BYTES
        files[-1][name], room = array, room - array.nbytes
    folder.mkdir()
    for number, held in enumerate(files):
        safetensors.numpy.save_file(held, file := folder / f"{number:05d}.safetensors")
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private, whatever the umask


def read_safetensors(folder: Path, names: Collection[str]) -> Arrays:
    arrays: dict[str, NDArray[Any]] = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(file, "numpy") as reader:
            arrays |= {name: reader.get_tensor(name) for name in reader.offset_keys() if name in names}
    return arrays
