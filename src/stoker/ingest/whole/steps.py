"""Give each row its step in the run: from its own count, or from the lines above it."""

import numpy as np

from stoker.ingest.whole.repeats import changes, has_own_position, passes
from stoker.ingest.whole.track import Track, distinct, last_before, merged
from stoker.record.history import MAX_PIECE, Floats, line_of


def take_label_as_step(track: Track) -> None:
    """`12: loss 0.3` is srun's task 12, unless the label rises from line to line."""
    label = track["rank"]
    if (
        not track.family.counter
        and len(track) > 2
        and np.mean(np.diff(label) > 0) > 0.9
        and label[-1] == np.nanmax(label)
        and len(np.unique(label)) > 0.9 * len(label)
    ):
        track.family = track.family._replace(counter="step", by_epoch=False)
        track.columns |= {"count": label, "rank": track.unknown()}


def inherit_epochs(tracks: list[Track]) -> None:
    givers = [
        track for track in tracks if track.own_epoch and not track.family.context and distinct(track["epoch"]) > 0
    ]
    headings = [
        track for track in givers if not track.values and (track.knows("epochs") or distinct(track["epoch"]) > 1)
    ]
    givers = headings or [track for track in givers if distinct(track["epoch"]) > 1]
    for column in ("epoch", "epochs") if givers else ():
        marks = merged(givers, column)
        for track in tracks:
            if not track.own_epoch and not track.structured and len(marks[0]):
                track.columns[column] = last_before(track.places, *marks)


def _resets_each_epoch(track: Track) -> bool:
    count, epoch = track["count"], np.floor(track["epoch"])
    begins = changes(epoch)[1:] & ~(epoch[1:] < epoch[:-1])
    return bool(begins.any() and np.mean(count[1:][begins] <= count[:-1][begins]) > 0.5)


def count_steps(track: Track) -> None:
    """Sets `step`, which is unknown if the log does not say how long an epoch is, and `order`, which only sorts."""
    count, total, epoch, kind = track["count"], track["total"], np.floor(track["epoch"]), track.family.counter
    track.columns["step"] = track.columns["order"] = count if kind else track.unknown()
    if not kind:
        track.columns["order"] = track["epoch"]
        return
    resets = track.knows("epoch") and _resets_each_epoch(track)
    within_one_epoch = kind != "step" and track.own_epoch and distinct(epoch) == 1 and track.knows("total")
    if track.own_epoch and (resets or within_one_epoch):
        first = np.nanmin(epoch)
        earlier = epoch - (0 if first == 0 or (first > 1 and np.nanmin(count) == 0 and kind != "bar") else 1)
    elif resets or kind != "step":
        earlier = passes(track) + (max(0, np.nan_to_num(epoch[0]) - 1) if kind == "mean-bar" else 0.0)
        if not earlier[-1]:
            return
        again = np.flatnonzero(np.diff(earlier))
        if not resets and kind != "mean-bar" and np.median(count[again]) < 0.9 * np.nanmax(count):
            return  # it fell from midway, so the run began again
    else:
        return
    track.columns["order"] = earlier * (np.nanmax(count) + 1) + count
    track.columns["step"] = earlier * total + count


def main_bar(tracks: list[Track], main: Track | None) -> Track | None:
    """Of the bars without readings, the rows of the one that counts training steps."""
    bars = [
        track for track in tracks if track.family.counter == "bar" and not track.values and not track.family.context
    ]
    if not bars:
        return None
    bar = max(bars, key=len)
    totals = np.nan_to_num(bar["total"])
    if main is not None:
        votes = last_before(main.places, bar.places, totals)
        votes = votes[~np.isnan(votes)]
    else:
        votes = totals[bar["elapsed"] == np.fmax.reduce(bar["elapsed"])]
    candidates, counts = np.unique(votes, return_counts=True)
    if not len(candidates):
        return None
    bar.select(totals == candidates[counts.argmax()])
    return bar


def inherit(track: Track, giver: Track, column: str) -> Floats:
    """The giver's last value above each row, or the next below if the giver's line always follows."""
    above = np.searchsorted(giver.places, track.places, "right")
    follows = (
        len(track) > 1
        and bool(track.values)
        and above[0] == 0
        and (np.diff(above) > 0).all()
        and above[-1] < len(giver)
    )
    evaluates = bool(track.family.context) or len(track) * 2 <= len(giver)
    below = np.full(len(track), follows and not evaluates)
    if giver.family.counter == "bar":
        # `tqdm.write` clears the bar, prints, and draws the bar again. Only that drawing is sure to be up to date.
        before, after = giver.places[np.maximum(above - 1, 0)], giver.places[np.minimum(above, len(giver) - 1)]
        cleared = (track.places & MAX_PIECE > 0) & (track.places - before != 1)
        below |= cleared & (line_of(after) == line_of(track.places) + 1)
    found: Floats = np.append(np.nan, giver[column])[above + below]
    return found


def step_giver(tracks: list[Track], main: Track | None, bar: Track | None) -> Track | None:
    """The track whose steps rows without a count take."""
    if main is not None and main.family.counter:
        return main
    counting = [
        t for t in tracks if t.family.counter not in ("", "bar") and has_own_position(t) and not t.family.context
    ]
    candidates = [track for track in (*counting, *filter(None, [bar])) if distinct(track["step"]) > 1 or track is bar]
    if main is None:
        return max(candidates, key=len, default=None)
    spread = {track: distinct(inherit(main, track, "step")) for track in candidates}
    best = max(candidates, key=spread.__getitem__, default=None)
    enough = max(min(3, len(main)), min(len(main), 1000) / 16 / max(1, distinct(main["rank"])))
    return best if best is not None and spread[best] >= enough else None


def running_total(bar: Track) -> Floats:
    """A clock that goes on where each new bar starts again from zero."""
    elapsed = bar["elapsed"]
    restarted = np.flatnonzero((elapsed[1:] < elapsed[:-1]) | (np.diff(passes(bar)) > 0))
    carried = np.zeros(len(elapsed))
    carried[restarted + 1] = np.nan_to_num(elapsed[restarted])
    total: Floats = elapsed + np.cumsum(carried)
    return total


def reached_the_end(track: Track) -> bool:
    count, total, epoch, epochs = (track[name][-1] for name in ("count", "total", "epoch", "epochs"))
    recent = np.diff(track["count"][-20:])
    stride = np.median(recent[recent > 0]) if (recent > 0).any() else 1
    counts_from_zero = np.fmin.reduce(track["count"]) == 0 and track.family.counter != "bar"
    at_total = bool(total - count < stride + counts_from_zero) and not track.cut_short
    counts_the_run = track["order"] is track["count"] and (track.family.counter == "step" or not track.knows("epoch"))
    if track.family.counter and counts_the_run and not epoch < epochs - 1:
        return at_total
    return bool(epoch >= epochs - (np.fmin.reduce(track["epoch"]) == 0)) and (at_total or not track.family.counter)
