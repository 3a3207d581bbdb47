"""Names that say how far training has come, as opposed to names of readings."""

from functools import lru_cache
from typing import Literal

from stoker.record.meaning import TEST, TRAINING, VALIDATION, words

Counter = Literal["step", "batch", "epoch"]

_LAST_WORD: dict[str, Counter] = {
    **dict.fromkeys(("step", "steps", "iter", "iters", "iteration", "iterations", "it", "itr"), "step"),
    **dict.fromkeys(("update", "updates", "timesteps", "globalstep", "gstep"), "step"),
    **dict.fromkeys(("batch", "batches", "minibatch", "ba"), "batch"),
    **dict.fromkeys(("epoch", "epochs", "ep", "epo", "epch"), "epoch"),
}
_OF_THE_RUN = {"global", "num", "trainer", "info", "current", "cur", "optimizer", "optim", "opt", "completed", "lr"}
_OF_THE_RUN |= TRAINING | VALIDATION | TEST
_NOT_A_POSITION = {"per", "max", "every", "best", "warmup", "micro", "skipped", "nan", "time", "size", "last", "loss"}
_NOT_A_POSITION |= {"total", "accumulation", "from", "next", "ms", "s", "sec", "save", "log", "logging", "avg"}


@lru_cache(maxsize=1 << 14)
def counter_named(key: str, step_key: str | None = None) -> tuple[Counter, int] | None:
    """What the key counts, and how strong its claim is when a line has several."""
    if step_key and (key == step_key or key.endswith(f" {step_key}")):
        return "step", 9
    *earlier, name = key.split() or [""]
    found = [word for word in words(name) if word not in ("idx", "index", "id", "no", "number", "count")]
    if found[-2:] == ["total", "timesteps"] and not step_key:
        return "step", 3
    if len(found) == 2 and found[0] in ("total", "acc") and found[1] in ("step", "iter", "it") and not step_key:
        return "step", 3
    if len(found) > 1 and found[-1] == "num":
        found.pop()
    if not found or (counter := _LAST_WORD.get(found[-1])) is None or not _OF_THE_RUN.issuperset(found[:-1]):
        return None
    if step_key and counter != "epoch":
        return None
    before = words(earlier[-1]) if earlier else ()
    if not _NOT_A_POSITION.isdisjoint(before) or "lr" in found:
        return None
    if "global" in (*before, *found) or found[-2:] == ["num", "updates"]:
        return ("step" if counter == "batch" else counter), 4
    if found[-1].endswith("s") and (earlier or "num" in found):  # "Num epochs" and "training steps" are settings
        return None
    return counter, 0 if key == "_step" else 1 if found[-1] == "update" else 2
