"""From a scan's sheets to series with steps, times, ranks and attempts."""

from dataclasses import dataclass

import numpy as np

from stoker.ingest.options import Options
from stoker.ingest.sheet import Scan
from stoker.ingest.whole import repeats, restarts, screening, steps
from stoker.ingest.whole.track import Track, distinct, tracks_of
from stoker.record.history import NO_RANK, Attempt, Floats, Ints, Series
from stoker.record.meaning import is_score, training_loss

PROGRESS = "progress"  # the series of a log that has a training bar and no loss


@dataclass
class Assembly:
    scan: Scan
    tracks: list[Track]
    series: dict[str, Series]
    attempts: list[Attempt]
    boundaries: Ints  # the place at which each attempt after the first begins


def _main(tracks: list[Track], loss_key: str | None) -> Track | None:
    owners = {name: track for track in tracks for name in track.names.values()}
    name = loss_key if loss_key in owners else training_loss({name: len(track) for name, track in owners.items()})
    counting = [track for track in tracks if track.values and track.family.counter and not track.family.context]
    return owners[name] if name else max(counting, key=len, default=None)


def _falls(track: Track) -> int:
    return int((track["order"][1:] < track["order"][:-1]).sum())


def _settle_steps(tracks: list[Track], main: Track | None, giver: Track | None) -> None:
    for track in tracks if giver else ():
        assert giver is not None
        inner_loop = bool(track.family.context and track.family.counter) and _falls(track) > _falls(giver)
        if track is giver or (track.family.counter and repeats.has_own_position(track) and not inner_loop):
            continue
        track.columns["step"] = steps.inherit(track, giver, "step")
        if track is main and not repeats.has_own_position(track):
            track.columns["order"] = steps.inherit(track, giver, "order")
        if giver.knows("elapsed") and not track.knows("elapsed"):
            track.columns["elapsed"] = steps.inherit(track, giver, "elapsed")


def _settle_time(track: Track) -> None:
    """A line without a stamp takes the last one above it only where stamps are about as frequent as such lines."""
    stamped = any(sheet.form.stamped for sheet in track.sheets) and track.knows("time")
    if not stamped and (not track.knows("time") or repeats.changes(track["time"]).mean() <= 0.5):
        track.columns["time"] = track["elapsed"]


def _whole_numbers(column: Floats, unknown: int) -> Ints:
    if column.strides == (0,):
        return np.broadcast_to(np.int64(unknown if np.isnan(column[0]) else column[0]), len(column))
    return np.nan_to_num(column, nan=unknown).astype(np.int64)


def _series(track: Track, boundaries: Ints, extra: dict[str, Floats]) -> dict[str, Series]:
    attempts = (
        np.searchsorted(boundaries, track.places, "right") + 1
        if len(boundaries)
        else np.broadcast_to(np.int64(1), len(track))
    )
    shared = (track["step"], track["time"], attempts, _whole_numbers(track["rank"], NO_RANK), track.places)
    found = {}
    for key, values in track.values.items():
        series, fresh = Series(values, *shared), repeats.fresh_rows(track, key)
        found[track.names[key]] = series if fresh is None else series[fresh]
    return found | {key: Series(values, *shared)[~np.isnan(values)] for key, values in extra.items()}


def assemble(scan: Scan, options: Options) -> Assembly:
    tracks, resumes = tracks_of(scan), np.array(scan.resumes, np.int64)
    for track in tracks:
        steps.take_label_as_step(track)
    screening.drop_settings(tracks, options.loss_key)
    steps.inherit_epochs(tracks)
    for track in tracks:
        if track.values and "bar" in track.family.counter:
            track.columns["elapsed"] = steps.running_total(track)
            repeats.collapse_bar(track)
        elif repeats.has_own_position(track):
            repeats.drop_copies(track, resumes)
    screening.name_keys(tracks)
    main = _main(tracks, options.loss_key)
    if bar := steps.main_bar(tracks, main):
        bar.columns["elapsed"] = steps.running_total(bar)
    for track in tracks:
        steps.count_steps(track)
    giver = steps.step_giver(tracks, main, bar)
    _settle_steps(tracks, main, giver)
    for track in tracks:
        if not repeats.has_own_position(track):
            repeats.drop_copies(track, resumes)
        _settle_time(track)

    extra: dict[str, Floats] = {}
    if main is None and giver is bar and bar and distinct(bar["count"]) > 20:
        repeats.collapse_bar(main := bar)
        extra[PROGRESS] = main["step"]
    elif main and main.knows("epoch") and (main.own_epoch or not main.knows("step")):
        extra["epoch"] = main["epoch"]
    attempts, boundaries = restarts.attempts_of(scan, main, restarts.first_rows(main, resumes) if main else [])
    ended = any(steps.reached_the_end(track) for track in (main, giver) if track and main)
    attempts[-1].outcome = "finished" if ended and scan.outcome == "unknown" else scan.outcome
    series: dict[str, Series] = {}
    for track in sorted(tracks, key=lambda track: (track is not main, not any(map(is_score, track.values)))):
        series |= _series(track, boundaries, extra if track is main else {})
    return Assembly(scan, tracks, {key: one for key, one in series.items() if len(one)}, attempts, boundaries)
