"""Tell metrics from settings and other numbers, and give each metric its name."""

import numpy as np

from stoker.ingest.whole.track import Track, distinct
from stoker.record.history import Floats, place
from stoker.record.meaning import TRAINING, is_eval, is_loss, is_metric, is_score, is_whole_loss, words

_FEW = 3
_BLOCK_LINES = 8  # a step's block of lines may begin this far above its loss


def advances(track: Track) -> bool:
    return distinct(track["count"]) > 1 or (track.own_epoch and distinct(track["epoch"]) > 1)


def _is_result(key: str, values: Floats, during_training: bool, positioned: bool) -> bool:
    if not is_score(key) or not (during_training or is_loss(key)):
        return False
    if distinct(values) > 1 or np.isnan(values).any() or (positioned and is_loss(key)):
        return True
    return during_training and (is_eval(key) or is_whole_loss(key)) and bool(values.any())


def _metrics_of(track: Track, stepped: list[Track], began: int) -> list[str]:
    during = bool(track.places[-1] >= began)
    positioned = bool(track.family.counter or track.family.by_epoch)
    beside_a_result = any(is_score(key) for sheet in track.sheets for key in sheet.form.keys)
    if any(
        _is_result(key, values, during, positioned and (during or track.family.counter == "step"))
        for key, values in track.values.items()
    ):
        return list(track.values)
    if beside_a_result and during and (advances(track) or (track.family.context and stepped)):
        return list(track.values)
    interleaved = any(np.ptp(np.searchsorted(one.places, track.places[[0, -1]])) >= 2 for one in stepped)
    if advances(track) and len(track) >= _FEW and (interleaved or (not stepped and track.family.counter == "step")):
        return list(track.values)
    as_frequent = any(len(track) >= max(2 * _FEW, len(one) / 2) for one in stepped)  # then even a constant rate counts
    changing = (
        key for key, values in track.values.items() if distinct(values) >= _FEW or (as_frequent and is_metric(key))
    )
    return list(changing) if interleaved else []


def drop_settings(tracks: list[Track], loss_key: str | None) -> None:
    """A metric changes as training goes on, or is named as a result and printed once training is under way."""
    scored = [track for track in tracks if any(map(is_score, track.values))]
    stepped = [track for track in scored if advances(track)] or [track for track in scored if len(track) > 2 * _FEW]
    stepped = sorted(stepped, key=len)[-_FEW:]
    began = min((int(track.places[0]) for track in stepped), default=-1)
    for track in tracks:
        if track.structured or not track.values or loss_key in track.values:
            continue
        setting_first = track.places[0] < began - place(0, _BLOCK_LINES) and began <= track.places[-1]
        if setting_first and not track.family.counter and track not in scored:
            track.select(track.places >= began)
        track.values = {key: track.values[key] for key in _metrics_of(track, stepped, began)}
        if not track.values:
            track.select(slice(0))
    tracks[:] = [track for track in tracks if len(track)]


def _in_context(key: str, context: str) -> str:
    return f"{context}/{key}" if context and not is_eval(key) and TRAINING.isdisjoint(words(key)) else key


def name_keys(tracks: list[Track]) -> None:
    """Where families share a key, the one that best deserves it keeps it and the others say how they differ."""

    def claim(track: Track) -> tuple[bool, float]:
        one_batch_of_many = bool(track.family.context) and track.family.counter == "batch" and len(track) > 1
        return one_batch_of_many, -len(track) * (4 if advances(track) else 1) + bool(track.family.context) / 2

    taken: set[str] = set()
    for track in sorted(tracks, key=claim):
        family = track.family
        kind = "epoch" if family.by_epoch else {"": "summary", "mean-bar": "bar"}.get(family.counter, family.counter)
        for key in track.values:
            # A line that has both losses is not about evaluation alone, whatever word it begins with.
            mixed = is_loss(key) and any(is_loss(other) and is_eval(other) for other in track.sheets[0].form.keys)
            name = base = key if mixed else _in_context(key, family.context)
            copies = 1
            while name in taken:
                name, copies = f"{base} ({kind}{f' {copies}' * (copies > 1)})", copies + 1
            taken.add(name)
            track.names[key] = name
