"""Tell metrics from settings and other numbers, and give each metric its name."""

import numpy as np

from stoker.ingest.whole.track import Track, distinct
from stoker.record.meaning import TRAINING, is_eval, is_loss, is_score, is_whole_loss, words

_FEW = 3


def advances(track: Track) -> bool:
    return distinct(track["count"]) > 1 or (track.own_epoch and distinct(track["epoch"]) > 1)


def _is_result(key: str, values: np.ndarray, during_training: bool) -> bool:
    if not is_score(key):
        return False
    varies = distinct(values) > 1 or bool(np.isnan(values).any())
    return varies or (during_training and (is_eval(key) or is_whole_loss(key)) and bool(values.any()))


def drop_settings(tracks: list[Track], loss_key: str | None) -> None:
    """A metric changes as training goes on, or is named as a result and printed once training is under way."""
    stepped = [track for track in tracks if any(map(is_score, track.values)) and advances(track)]
    began = min((track.places[0] for track in stepped), default=-1)
    for track in tracks:
        if track.structured or not track.values:
            continue
        positioned = bool(track.family.count or track.family.by_epoch)
        if not positioned and track.places[0] < began <= track.places[-1] and not any(map(is_score, track.values)):
            track.select(track.places >= began)
        during = bool(track.places[-1] >= began)
        beside_a_result = any(is_score(key) for sheet in track.sheets for key in sheet.form.keys)
        if loss_key in track.values or (advances(track) and (beside_a_result or len(track) >= _FEW)):
            continue
        if any(
            _is_result(key, values, during) or (positioned and is_whole_loss(key))
            for key, values in track.values.items()
        ):
            continue
        if track.family.context and during and began >= 0 and beside_a_result:
            continue
        interleaved = during and any(np.diff(np.searchsorted(t.places, track.places[[0, -1]]))[0] >= 2 for t in stepped)
        kept = {key: values for key, values in track.values.items() if interleaved and distinct(values) >= _FEW}
        track.values = kept
        if not kept:
            track.select(slice(0))
    tracks[:] = [track for track in tracks if len(track)]


def _in_context(key: str, context: str) -> str:
    return f"{context}/{key}" if context and not is_eval(key) and TRAINING.isdisjoint(words(key)) else key


def name_keys(tracks: list[Track]) -> None:
    """Where families share a key, the one that best deserves it keeps it and the others say how they differ."""

    def claim(track: Track) -> tuple[bool, int]:
        one_batch_of_many = bool(track.family.context) and track.family.count == "batch" and len(track) > 1
        return one_batch_of_many, -len(track) + bool(track.family.context)

    taken: set[str] = set()
    for track in sorted(tracks, key=claim):
        family = track.family
        kind = "epoch" if family.by_epoch else {"": "summary", "mean-bar": "bar"}.get(family.count, family.count)
        for key in track.values:
            # A line that has both losses is not about evaluation alone, whatever word it begins with.
            mixed = is_loss(key) and any(is_loss(other) and is_eval(other) for other in track.sheets[0].form.keys)
            name = base = key if mixed else _in_context(key, family.context)
            copies = 1
            while name in taken:
                name, copies = f"{base} ({kind}{f' {copies}' * (copies > 1)})", copies + 1
            taken.add(name)
            track.names[key] = name
