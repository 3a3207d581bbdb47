"""What the views need to know about a run besides its readings and lines."""

import msgspec

from stoker.web.cache import tracks
from stoker.web.cache.database import Cache


class Context(msgspec.Struct):
    sources: list[str] = []
    from_log: bool = False
    progress: str | None = None  # the key whose readings tell the step best
    losses: dict[str, str | None] = {}  # keys by their role


def context_of(cache: Cache) -> Context:
    return cache.get("context", Context) or Context()


def tracks_named(cache: Cache, key: str) -> list[tracks.Track]:
    """`@train_loss` and `@eval_loss` stand for whatever the run calls them. A metric hides a system reading's name."""
    found = tracks.all_tracks(cache, key)
    if not found and key.startswith("@") and (named := context_of(cache).losses.get(key[1:])):
        found = tracks.all_tracks(cache, named)
    return [track for track in found if not track.of_system] or found
