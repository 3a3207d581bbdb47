"""A job's files as one history."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from stoker.common.errors import UserError, did_you_mean
from stoker.ingest.console import terminal
from stoker.ingest.jobs import Job
from stoker.ingest.options import Options
from stoker.ingest.sources import Source, scan_job
from stoker.ingest.whole.assembly import Assembly, assemble
from stoker.record.history import NO_RANK, Attempt, History, Line, Series, source_and_line
from stoker.record.meaning import LOSS_KEY_SETTING, is_loss, training_loss


@dataclass
class Reading:
    history: History
    sources: list[Source]
    parts: list[tuple[Assembly, Source]]

    def placed(self, line: Line) -> Line:
        """The line with its attempt, and with its file's rank if it shows none."""
        source = self.sources[source_and_line(line.place)[0]]
        part = next(part for part, its_source in self.parts if its_source is source)
        attempts = self.history.attempts
        attempt = int(np.searchsorted(part.boundaries, line.place, "right")) + 1 + len(attempts) - len(part.attempts)
        if len(part.attempts) == 1 < len(attempts) and line.time is not None:  # stderr shows no restart of its own
            attempt = next(
                (a.number for a in reversed(attempts) if a.start is not None and a.start <= line.time), attempt
            )
        return line._replace(attempt=attempt, rank=source.rank if line.rank is None else line.rank)


def _attempts(parts: list[Assembly]) -> list[Attempt]:
    """Files that saw fewer restarts than others are taken to hold the last attempts."""
    attempts = [Attempt(number + 1) for number in range(max(len(part.attempts) for part in parts))]
    for part in sorted(parts, key=lambda part: -len(part.series)):
        for whole, own in zip(reversed(attempts), reversed(part.attempts), strict=False):
            whole.outcome = (
                own.outcome if whole.outcome == "unknown" or part.scan.outcome != "unknown" else whole.outcome
            )
            if own.start is None or own.end is None:
                continue
            if whole.start is None or whole.end is None:
                whole.start, whole.end = own.start, own.end
            elif abs(own.end - whole.end) < 1e6:  # of the same clock
                whole.end = max(whole.end, own.end)
                whole.start = min(whole.start, own.start) if len(part.attempts) == len(attempts) else whole.start
    return attempts


def _series(parts: list[tuple[Assembly, Source]], attempts: int) -> dict[str, Series]:
    found: dict[str, dict[int | None, Series]] = defaultdict(dict)
    for part, source in parts:
        aside = source.echoes_history and any(map(is_loss, found))
        for name, series in part.series.items():
            key = f"console/{name}" if aside else name
            if shift := attempts - len(part.attempts):
                series = replace(series, attempts=series.attempts + shift)
            if source.rank is not None:
                series = replace(series, ranks=np.where(series.ranks == NO_RANK, source.rank, series.ranks))
            if len(series) > len(found[key].get(source.rank, ())):  # two handlers may write the same lines to two files
                found[key][source.rank] = series
    return {
        key: Series.joined(list(of.values())).across_files() if len(of) > 1 else next(iter(of.values()))
        for key, of in found.items()
    }


def _quote(sources: list[Source], history: History, places: Iterable[int]) -> dict[int, str]:
    wanted = set(places)
    found = {line.place: line.text.strip() for line in history.lines if line.place in wanted}
    for index in {source_and_line(where)[0] for where in wanted - set(found)}:
        here = [where for where in wanted - set(found) if source_and_line(where)[0] == index]
        if quote := sources[index].quote:
            found |= quote(here)
        elif texts := sources[index].texts:
            found |= terminal.quote(terminal.blocks(texts(), index, []), here)
    return found


def _check_keys(job: Job, reading: Reading, options: Options) -> None:
    series = reading.history.series
    if options.loss_key:
        if options.loss_key not in series and not job.found_in_folder:
            hint = did_you_mean(options.loss_key, series) or " --explain shows what was read."
            raise UserError(f"{job.name} has no readings of '{options.loss_key}'.{hint}")
        reading.history.config[LOSS_KEY_SETTING] = options.loss_key
    key = options.loss_key or training_loss({key: len(one) for key, one in series.items()})
    if options.step_key and not job.found_in_folder and (key not in series or np.isnan(series[key or ""].steps).all()):
        raise UserError(
            f"{job.name} has no whole number named '{options.step_key}' to take as the "
            f"step.{did_you_mean(options.step_key, series)}"
        )


def read_job(job: Job, options: Options) -> Reading:
    with np.errstate(all="ignore"):  # a log may hold any number
        scanned = scan_job(job, options)
        parts = [(assemble(scan, options), source) for scan, source in scanned.scans]
    if not job.found_in_folder and all(source.format == "binary" for source in scanned.sources) and scanned.sources:
        raise UserError(f"{job.name} is not a log: it is neither text nor a TensorBoard or W&B file.")
    history = History(job.name, [source.name for source in scanned.sources], from_log=True)
    reading = Reading(history, scanned.sources, parts)
    history.attempts = _attempts([part for part, _ in parts])
    history.series = _series(parts, len(history.attempts))
    for part, source in parts:
        history.lines += map(reading.placed, part.scan.lines)
        history.config |= part.scan.config
        for topic, values in part.scan.facts.items():
            history.facts.setdefault(topic, {}).update(values)
        history.skipped += [
            text + f" ({source.name})" * (len(job.files) > 1) for text in dict.fromkeys(part.scan.skipped)
        ]
    history.quote = lambda places: _quote(scanned.sources, history, places)
    _check_keys(job, reading, options)
    return reading
