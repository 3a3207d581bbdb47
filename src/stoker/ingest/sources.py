"""Read each file of a job with the reader that its content calls for."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from stoker.common.textfile import Decoder
from stoker.ingest.console import terminal
from stoker.ingest.console.echoes import is_only_a_script
from stoker.ingest.console.scanner import Scanner
from stoker.ingest.formats import delimited, documents, mlflow, tensorboard, wandb
from stoker.ingest.jobs import Job, LogFile
from stoker.ingest.options import Options
from stoker.ingest.raw import head_of, raw_chunks
from stoker.ingest.recordings import reading as recording
from stoker.ingest.recordings.rows import form_of
from stoker.ingest.sheet import Records, Scan
from stoker.record import scripts
from stoker.record.history import place

_LOGS = (".out", ".err", ".log")
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a]")


@dataclass
class Source:
    """One stream of lines or records. Its index among the job's sources is part of each place."""

    name: str
    format: str
    rank: int | None = None
    texts: Callable[[], Iterable[str]] | None = None  # reads it again, to quote a line
    quote: Callable[[Iterable[int]], dict[int, str]] | None = None  # where its lines are not the file's
    echoes_history: bool = False  # the console of a file that has the readings themselves too


@dataclass
class Scanned:
    sources: list[Source] = field(default_factory=list)
    scans: list[tuple[Scan, Source]] = field(default_factory=list)


def _texts(file: LogFile, skipped: list[str]) -> Iterator[str]:
    return terminal.decoded(raw_chunks(file.path, skipped), skipped)


def _is_a_script(file: LogFile, text: str) -> bool:
    if len(text) > scripts.MAX_SCRIPT_CHARS or not text.strip():
        return False
    marked = bool(scripts.SHEBANG.match(text) or scripts.DIRECTIVE.search(text))
    return file.path.suffix.lower() in scripts.SUFFIXES[:-1] or (
        marked and file.path.suffix.lower() not in _LOGS and is_only_a_script(text)
    )


def _scan_text(file: LogFile, head: bytes, index: int, options: Options) -> tuple[Scan, str]:
    text = Decoder(head).decode(head[:400_000])
    scanner = Scanner(options)
    scan, records = scanner.scan, Records(scanner.scan, options.step_key)
    if len(_CONTROL.findall(text[:8192])) > len(text[:8192]) / 50:
        scan.skipped.append("all of it, since it is neither text nor a TensorBoard or W&B file")
        return scan, "binary"
    if _is_a_script(file, text):
        scan.facts[scripts.TOPIC] = {file.name: msgspec.to_builtins(scripts.Script(text, place(index, 1), place(0, 1)))}
        return scan, "a job script"
    start = next(terminal.blocks([text], 0, []), None)
    if not options.pattern and documents.recognises(re.sub("\r\n?", "\n", text)):
        documents.read(_texts(file, scan.skipped), index, scan, records)
        name = "JSON"
    elif not options.pattern and start and (dialect := delimited.dialect_of(start.text)):
        delimited.read(terminal.blocks(_texts(file, scan.skipped), index, scan.skipped), dialect, scan, records)
        name = "a table"
    else:
        return scanner.read(_texts(file, scan.skipped), index), "text"
    records.flush()
    return scan, name


def scan_job(job: Job, options: Options) -> Scanned:
    result = Scanned()
    shared = Scan()  # MLflow's files make one stream, and so do the event files that each restart adds
    records = Records(shared, options.step_key)
    if job.mlflow_run:
        result.sources = [Source(file.name, "MLflow", texts=lambda file=file: _texts(file, [])) for file in job.files]  # type: ignore[misc]
        mlflow.read(job.mlflow_run, [file.path for file in job.files], 0, shared, records)
        result.scans.append((shared, Source(job.name, "MLflow")))
    for file in () if job.mlflow_run else job.files:
        _scan_file(file, options, result, shared, records)
    records.flush()
    return result


def _scan_file(file: LogFile, options: Options, result: Scanned, shared: Scan, shared_records: Records) -> None:
    head, index = head_of(file.path), len(result.sources)
    source = Source(file.name, "", file.rank)
    result.sources.append(source)
    if tensorboard.recognises(head):
        source.format = "TensorBoard"
        tensorboard.read(file.path, index, shared, shared_records, file.context)
        if all(scan is not shared for scan, _ in result.scans):
            result.scans.append((shared, source))
    elif head.startswith(wandb.MAGIC):
        source.format, scan = "W&B", Scan()
        records = Records(scan, options.step_key)
        wandb.read(file.path, index, scan, records)
        records.flush()
        console = Source(
            f"{file.name} (console)", "text", file.rank, lambda: wandb.console_text(file.path), echoes_history=True
        )
        result.sources.append(console)
        result.scans += [(scan, source), (Scanner(options).read(wandb.console_text(file.path), index + 1), console)]
    elif form := form_of(Decoder(head).decode(head[:24_000])):
        skipped: list[str] = []
        source.format, source.quote = "an editor's recording", recording.quoter(lambda: _texts(file, []), form, index)
        result.scans.append((recording.read(_texts(file, skipped), form, index, options, skipped), source))
    else:
        scan, source.format = _scan_text(file, head, index, options)
        source.texts = (lambda: _texts(file, [])) if source.format in ("text", "a table", "a job script") else None
        result.scans.append((scan, source))
