"""The benchmark's runs, as a Stoker store and as TensorBoard event files with the same scalars."""

import struct
import time

import msgspec
import numpy as np

from stoker.record.events import FORMAT, Config, Console, Exit, Metrics, Start
from stoker.record.store import RunInfo, Store

KEYS = ["train/loss", *(f"layers/norm_{index}" for index in range(9))]
LONG_STEPS, LOG_LINES, SWEEP_RUNS, SWEEP_STEPS, WIDE_KEYS, RANKS = 1_000_000, 5_000_000, 1000, 500, 200, 4
BEGAN = time.time() - 3e6
encode_lines = msgspec.json.Encoder().encode_lines


def curves(seed, steps, keys):
    rng = np.random.default_rng(seed)
    falling = 2 + 5 * np.exp(-np.arange(steps) / steps * rng.uniform(3, 9))
    return (falling[:, None] + rng.normal(0, 0.05, (steps, keys))).astype(np.float32)


def log_line(index):
    return f"step {index // RANKS} | loss {2 + 1e4 / (index + 2e3):.4f} | lr 3.0e-04 | {index * 7919 % 9973} tokens/s"


def write_run(store, info, keys, values, lines=0):
    attempt = store.open_run(info).attempt(1)
    attempt.path.mkdir()
    start, config = (
        Start(BEGAN, FORMAT, "node", 1),
        {f"option{n}": hash((info.created, n)) % (n + 1) for n in range(50)},
    )
    for rank in range(RANKS if lines else 1):
        with attempt.events_file(rank).open("wb") as file:
            file.write(encode_lines([start, Config(BEGAN, config)]))
            for begin in range(0, 0 if rank else len(values), 10_000):
                rows = enumerate(values[begin : begin + 10_000].tolist(), begin)
                file.write(
                    encode_lines([Metrics(BEGAN + step, dict(zip(keys, row, strict=True)), step) for step, row in rows])
                )
            file.write(encode_lines([Exit(BEGAN + max(len(values), lines / RANKS), "finished")]))
        with attempt.console_file(rank).open("wb") as file:
            file.write(encode_lines([start]))
            for begin in range(0, lines, 100_000):
                indices = range(begin + rank, min(lines, begin + 100_000), RANKS)
                file.write(
                    encode_lines([Console(BEGAN + index / RANKS, "stdout", log_line(index)) for index in indices])
                )


def _masked_crc32c(rows):
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = np.where(table & 1, table >> 1 ^ 0x82F63B78, table >> 1).astype(np.uint32)
    crc = np.full(len(rows), 0xFFFFFFFF, np.uint32)
    for column in np.ascontiguousarray(rows.T):
        crc = table[(crc ^ column) & 255] ^ crc >> 8
    return ((~crc >> 15 | ~crc << 17) + np.uint32(0xA282EAD8)).view(np.uint8).reshape(-1, 4)


def write_tensorboard(folder, keys, values):
    """An event a step. The records have one length, so NumPy can write a million in seconds."""

    def constant(content):
        return np.tile(np.frombuffer(content, np.uint8), (len(values), 1))

    def varint(numbers):
        return np.stack([numbers & 127 | 128, numbers >> 7 & 127 | 128, numbers >> 14], 1).astype(np.uint8)

    summary = []
    for key, column in zip(keys, values.T, strict=True):
        head = bytes([0x0A, len(key) + 7, 0x0A, len(key)]) + key.encode() + b"\x15"
        summary += [constant(head), column.copy().view(np.uint8).reshape(-1, 4)]
    steps, size = np.arange(len(values)), np.full(len(values), sum(part.shape[1] for part in summary))
    times = (BEGAN + steps).view(np.uint8).reshape(-1, 8)
    event = np.hstack(
        [constant(b"\x09"), times, constant(b"\x10"), varint(steps), constant(b"\x2a"), varint(size), *summary]
    )
    length = constant(struct.pack("<Q", event.shape[1]))
    folder.mkdir(parents=True)
    np.hstack([length, _masked_crc32c(length), event, _masked_crc32c(event)]).tofile(
        folder / "events.out.tfevents.1.node"
    )


def write_everything(folder):
    """The long run is the newest, so it is among the runs that the workspace charts first."""
    store, wide = Store(folder / "store"), [f"group{index // 20}/metric_{index}" for index in range(WIDE_KEYS)]
    for number in range(10):
        write_run(
            store,
            RunInfo(f"wide-{number}", "wide", created=BEGAN - 1 - number),
            wide,
            values := curves(number, 2000, WIDE_KEYS),
        )
        write_tensorboard(folder / f"tensorboard/wide-{number}", wide, values)
    write_run(
        store,
        RunInfo("chatty", "logs", created=BEGAN - 20),
        KEYS,
        values := curves(0, SWEEP_STEPS, len(KEYS)),
        LOG_LINES,
    )
    write_tensorboard(folder / "tensorboard/chatty", KEYS, values)
    for number in range(SWEEP_RUNS - 12):
        info = RunInfo(f"trial-{number}", "sweep", f"group-{number % 20}", created=BEGAN + number)
        write_run(store, info, KEYS, values := curves(number, SWEEP_STEPS, len(KEYS)))
        write_tensorboard(folder / f"tensorboard/trial-{number}", KEYS, values)
    write_run(
        store, RunInfo("long", "long", created=BEGAN + SWEEP_RUNS), KEYS, values := curves(0, LONG_STEPS, len(KEYS))
    )
    write_tensorboard(folder / "tensorboard/long", KEYS, values)
    with (folder / "plain.log").open("w") as file:  # a reading on every fifth line
        for index in range(LOG_LINES):
            file.write(
                f"{log_line(index // 5 * RANKS)}\n" if index % 5 == 0 else f"loader {index % 5}: read shard {index}\n"
            )
    (folder / "written").touch()
