"""Drop the rows that say nothing new: redraws of a bar, and the copies that other ranks and handlers print."""

import numpy as np

from stoker.ingest.whole.track import Mask, Track, distinct
from stoker.record.history import Floats, Ints, line_of
from stoker.record.meaning import is_eval, is_learning_rate, is_loss, words

_SAME_MOMENT_S = 60


def changes(values: Floats) -> Mask:
    """Whether each value differs from the one before. NaN equals NaN."""
    differs: Mask = (values[1:] != values[:-1]) & ~(np.isnan(values[1:]) & np.isnan(values[:-1]))
    return np.append(True, differs)


def passes(track: Track) -> Ints:
    """How often the count has begun again before each row."""
    count, total = track["count"], track["total"]
    again = np.append(False, count[1:] < count[:-1])
    again[1:] |= (
        changes(np.floor(track["epoch"]))[1:] & (count[1:] <= count[:-1]) & (track.own_epoch or bool(track.values))
    )
    after_the_end, lines = count[:-1] == total[:-1], np.diff(line_of(track.places))
    if track.family.counter == "mean-bar":
        again[1:] |= after_the_end & (lines > 1)
    elif track.family.counter == "bar" and track.values and not track.own_epoch:  # tqdm draws its last state twice
        again[1:] |= after_the_end & (lines > 0) & np.any([changes(v)[1:] for v in track.values.values()], axis=0)
    return np.cumsum(again)


def collapse_bar(track: Track) -> None:
    """One row for each position of the bar, and for a running mean one for each pass."""
    count, total = track["count"], track["total"]
    ends_pass = np.append(np.diff(passes(track)) > 0, True)
    if track.family.counter == "mean-bar" or (track.family.context and track.values):
        whole = ends_pass & (count == total)
        track.cut_short = bool(whole.any() and not whole[-1])
        whole[-1] |= any(np.isnan(values[-1]) for values in track.values.values())
        track.drop_repeats(whole if whole.any() else ends_pass)
        return
    keep = ends_pass | np.append(count[1:] != count[:-1], True)
    loss = next((values for key, values in track.values.items() if is_loss(key) and not is_eval(key)), None)
    if loss is not None and count[0] == 0 and np.isfinite(loss[0]):
        # In `for batch in bar`, a step's loss is shown before the bar counts that step, and then once more.
        fresh, position = changes(loss), np.cumsum(keep) - keep
        keep = fresh | (keep & ~np.isin(position, position[fresh]) & (count < total) & ~ends_pass)
        track.columns["count"] = np.fmin(count + 1, total)
    elif track.values and (count > 0).any():
        keep &= count > 0  # a new bar still shows the last one's values
    track.drop_repeats(keep)


def fresh_rows(track: Track, key: str) -> Mask | None:
    """A training bar goes on showing the last evaluation and the last epoch's mean. None if every row is fresh."""
    stays = is_eval(key) or "epoch" in words(key)
    return changes(track.values[key]) if track.family.counter == "bar" and stays else None


def _shared_by_ranks(track: Track) -> list[Floats]:
    """What copies of a line have in common. Each rank may show its own time and memory."""
    loss = [values for key, values in track.values.items() if is_loss(key)][:1]
    rates = [values for key, values in track.values.items() if is_learning_rate(key)]
    return loss + rates if loss else list(track.values.values())


def _drop_numbered_copies(track: Track, resumes: Ints) -> None:
    position = track["count"] if track.family.counter else track["epoch"]
    if (np.diff(position) > 0).all():
        return
    parts = [position, track["epoch"], *_shared_by_ranks(track)]
    identity = [np.nan_to_num(part, nan=np.inf) for part in parts if part.strides != (0,)]
    identity.append(np.searchsorted(resumes, track.places).astype(float))  # an exact resume repeats readings too
    order = np.lexsort(identity)
    same = np.ones(len(track) - 1, bool)
    for column in identity:
        same &= ~changes(column[order])[1:]
    same &= ~(np.diff(track["time"][order]) > _SAME_MOMENT_S)
    keep = np.ones(len(track), bool)
    keep[order[1:][same]] = False
    track.drop_repeats(keep)


def _drop_adjacent_copies(track: Track) -> None:
    """Without a count of its own, a row is a copy only where rows come in equal groups as a rule."""
    results = _shared_by_ranks(track)
    new = np.any([changes(column) for column in (*results, track["epoch"], track["step"])], axis=0)
    lengths = np.diff(np.append(np.flatnonzero(new), len(track)))
    varies = any(distinct(column) > 1 for column in results) or distinct(track["step"]) == len(lengths)
    if (
        varies
        and len(lengths) > 1
        and lengths.min() >= 2 - (np.median(lengths) >= 2 and np.mean(lengths == np.median(lengths)) > 0.8)
    ):
        track.drop_repeats(new)


def has_own_position(track: Track) -> bool:
    """Whether its lines say where they are, as opposed to a rounded epoch or an evaluation's batch."""
    if track.family.by_epoch:
        epochs = len(np.unique(track["epoch"]))
        return bool((track["epoch"] % 1 == 0).all()) and min(2, len(track)) <= epochs >= len(track) / 16
    return bool(track.family.counter) and not (track.family.context and track.family.counter != "step")


def drop_copies(track: Track, resumes: Ints) -> None:
    if track.structured or "bar" in track.family.counter or len(track) < 2 or not track.values:
        return
    if has_own_position(track):
        _drop_numbered_copies(track, resumes)
    else:
        _drop_adjacent_copies(track)
