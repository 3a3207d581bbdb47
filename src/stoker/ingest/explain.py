"""How a job's lines were read, and which numeric lines were not."""

from typing import Any

from stoker.ingest.reading import Reading
from stoker.ingest.sheet import Sheet
from stoker.ingest.whole.track import Track
from stoker.record.history import source_and_line

MAX_SHOWN = 25


def _form(sheet: Sheet, tracks: list[Track]) -> dict[str, Any]:
    own = [track for track in tracks if sheet in track.sheets]
    names = {key: name for track in own for key, name in track.names.items()}
    position = {name: sheet.column(name)[0] for name in ("count", "total", "epoch", "rank")}
    return {
        "line": source_and_line(int(sheet.places[0]))[1],
        "lines": len(sheet.places),
        "example": sheet.example,
        "position": {
            sheet.form.counter if name == "count" else name: float(v) for name, v in position.items() if v == v
        },
        "readings": {names[key]: float(sheet.values(key)[0]) for key in sheet.form.keys if key in names},
        "not_metrics": [key for key in sheet.form.keys if key not in names],
        "repeats_dropped": max((track.repeats for track in own), default=0),
    }


def explanation(reading: Reading) -> list[dict[str, Any]]:
    """For each file, the commonest forms of line first."""
    files = []
    for part, source in reading.parts:
        forms = [_form(sheet, part.tracks) for sheet in part.scan.sheets.values()]
        read = [form for form in forms if form["readings"] or (form["position"] and not form["not_metrics"])]
        unread = [
            {key: form[key] for key in ("line", "lines", "example", "not_metrics")}
            for form in forms
            if form["not_metrics"] and not form["readings"]
        ]
        unread += [
            {"line": source_and_line(u.place)[1], "lines": u.lines, "example": u.example, "not_metrics": []}
            for u in part.scan.unread
        ]
        files.append(
            {
                "file": source.name,
                "format": source.format,
                "read": sorted(read, key=lambda form: (not form["readings"], -form["lines"]))[:MAX_SHOWN],
                "unread": sorted(unread, key=lambda form: -form["lines"])[:MAX_SHOWN],
                "unread_lines": sum(form["lines"] for form in unread),
            }
        )
    return files
