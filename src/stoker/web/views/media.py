"""The images, videos, tables, histograms and texts that a run logged under one key."""

from typing import Annotated, Any

import msgspec

from stoker.web.cache.database import Cache

MAX_ITEMS = 1000


class MediaQuery(msgspec.Struct, forbid_unknown_fields=True):
    run: str
    key: str
    start: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)] = 0
    limit: Annotated[int, msgspec.Meta(ge=2, le=20_000)] = MAX_ITEMS


def media_of(cache: Cache, query: MediaQuery) -> dict[str, Any]:
    """Of more than `limit` items, that many, evenly spread."""
    found = cache.execute("SELECT rowid FROM events WHERE kind = 'media' AND key = ? ORDER BY rowid", (query.key,))
    total = len(rows := found.fetchall())
    if len(rows := rows[query.start :]) > query.limit:
        rows = [rows[index * (len(rows) - 1) // (query.limit - 1)] for index in range(query.limit)]
    items = []
    for row in rows:
        attempt, rank, content = cache.execute(
            "SELECT attempt, rank, content FROM events WHERE rowid = ?", row
        ).fetchone()
        event = msgspec.json.decode(content)
        shown = {name: event.get(name) for name in ("kind", "step", "time")} | {"details": event.get("details", {})}
        items.append(shown | {"attempt": attempt, "rank": rank, "path": event.get("file") and f"media/{event['file']}"})
    return {"items": items, "total": total}
