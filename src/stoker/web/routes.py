"""The routes of the JSON API. `docs/api.md` describes them."""

import gzip
import sqlite3
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import anyio
import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from stoker.common.errors import UserError
from stoker.common.safetext import printable
from stoker.web import assets
from stoker.web.cache import database
from stoker.web.cache.context import tracks_named
from stoker.web.catalog import Catalog, Entry, UnknownRunError
from stoker.web.confinement import OutsideError
from stoker.web.schedule import Schedule
from stoker.web.views import artifacts, files
from stoker.web.views.curves import CurvesQuery, lines_of
from stoker.web.views.log import LogQuery, log_page
from stoker.web.views.media import MediaQuery, media_of
from stoker.web.views.moments import MomentQuery, moment
from stoker.web.views.table import csv_parts

MAX_BODY_BYTES = 1 << 20
WAIT_S = 3.0  # for a run that has not been read yet
_LISTS = ("runs", "watch")  # a query string repeats these
_THREADS = 2  # more only share one interpreter, and delay the first answer of a screenful

Q = TypeVar("Q")
Tag = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class NotYetError(UserError):
    pass


class RunsQuery(msgspec.Struct, forbid_unknown_fields=True):
    since: str = ""
    watch: list[str] = []


class RunQuery(msgspec.Struct, forbid_unknown_fields=True):
    run: str


class FileQuery(msgspec.Struct, forbid_unknown_fields=True):
    run: str
    path: str = ""
    download: bool = False


class ArtifactQuery(msgspec.Struct, forbid_unknown_fields=True):
    artifact: str = ""
    path: str = ""
    download: bool = False


class Relabelling(msgspec.Struct, forbid_unknown_fields=True):
    run: str
    add_tags: Annotated[list[Tag], msgspec.Meta(max_length=100)] = []
    remove_tags: list[str] = []
    notes: Annotated[str, msgspec.Meta(max_length=20_000)] | None = None


_STATUSES = (
    (UnknownRunError, 404),
    (OutsideError, 403),
    (NotYetError, 202),
    (FileNotFoundError, 404),
    (PermissionError, 403),
)


async def _parsed(request: Request, kind: type[Q]) -> Q:
    """The parameters are a JSON body in a POST, and otherwise the query string."""
    try:
        if request.method != "POST":
            given = request.query_params
            named = {name: given.getlist(name) if name in _LISTS else given[name] for name in given if name != "token"}
            return msgspec.convert(named, kind, strict=False)
        if not request.headers.get("content-type", "").startswith("application/json"):  # a form cannot send this
            raise UserError("The body must be application/json.")
        body = b""
        async for part in request.stream():
            if len(body := body + part) > MAX_BODY_BYTES:
                raise UserError(f"A request may have {MAX_BODY_BYTES >> 20} MiB.")
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"The request is not valid: {error}.") from error


def _json(request: Request, content: Any, status: int = 200) -> Response:
    body, headers = msgspec.json.encode(content), {}
    if len(body) > 4096 and "gzip" in request.headers.get("accept-encoding", ""):  # a tunnel may be slow
        body, headers = gzip.compress(body, 1), {"Content-Encoding": "gzip"}
    return Response(body, status, headers, "application/json")


class Api:
    def __init__(self, catalog: Catalog, schedule: Schedule) -> None:
        self._catalog, self._schedule, self._opened = catalog, schedule, catalog.opened
        self._threads = anyio.CapacityLimiter(_THREADS)

    def routes(self) -> list[BaseRoute]:
        opened, cached = self._opened, self._cached
        return [
            Route("/", assets.index),
            Route("/static/{name:path}", assets.asset),
            self._route("runs", RunsQuery, self._runs, methods=("GET", "POST")),
            self._route(
                "run", RunQuery, cached(lambda cache, _: msgspec.Raw(cache.raw("details") or b"{}")), self._is_read
            ),
            self._route("curves", CurvesQuery, self._curves, self._is_read, ("GET", "POST")),
            self._route("csv", CurvesQuery, self._csv, self._is_read),
            self._route("report", RunQuery, cached(self._report), self._is_diagnosed),
            self._route("log", LogQuery, cached(log_page), self._is_read),
            self._route("moment", MomentQuery, cached(moment), self._is_read),
            self._route("media", MediaQuery, cached(media_of), self._is_read),
            self._route("diagnosis", RunQuery, cached(self._diagnosis), self._is_diagnosed),
            self._route("labels", Relabelling, self._relabel, methods=("POST",)),
            self._route("files", FileQuery, self._files),
            self._route("file", FileQuery, self._file),
            self._route("artifacts", ArtifactQuery, lambda query, _: artifacts.every_artifact(opened)),
            self._route("artifact", ArtifactQuery, lambda query, _: artifacts.artifact(opened, query.artifact)),
            self._route("artifact-file", ArtifactQuery, self._artifact_file),
        ]

    def _route(
        self,
        name: str,
        kind: type[Q],
        view: Callable[[Q, Request], Any],
        ready: Callable[[Entry], bool] | None = None,
        methods: Sequence[str] = ("GET",),
    ) -> Route:
        def answer(query: Q, request: Request) -> Response:
            with np.errstate(all="ignore"):  # a run may hold any number
                content = view(query, request)
            return content if isinstance(content, Response) else _json(request, content)

        async def endpoint(request: Request) -> Response:
            try:
                query = await _parsed(request, kind)
                await self._wait(getattr(query, "runs", None) or [getattr(query, "run", "")], ready)
                return await anyio.to_thread.run_sync(answer, query, request, limiter=self._threads)
            except (UserError, OSError) as error:
                message = f"{error.strerror}: {error.filename}." if isinstance(error, OSError) else str(error)
                status = next((status for cause, status in _STATUSES if isinstance(error, cause)), 400)
                return _json(request, {"error": printable(message)}, status)

        return Route(f"/api/{name}", endpoint, methods=list(methods))

    def _known(self, keys: Sequence[str]) -> list[Entry]:
        return [entry for key in keys if (entry := self._catalog.entries.get(key))]

    @staticmethod
    def _is_read(entry: Entry) -> bool:
        return entry.result is not None

    @staticmethod
    def _is_diagnosed(entry: Entry) -> bool:
        return entry.result is not None and (entry.result.diagnosed or entry.result.state == "running")

    async def _wait(self, keys: Sequence[str], ready: Callable[[Entry], bool] | None) -> None:
        self._schedule.notice(entries := self._known(keys), waiting=ready is not None)
        deadline = time.monotonic() + WAIT_S
        while ready and not all(map(ready, entries)) and time.monotonic() < deadline:
            await anyio.sleep(0.01)

    def _from_cache(self, key: str, read: Callable[[database.Cache], Any]) -> Any:
        entry = self._catalog.entry(key)
        if entry.result and entry.result.error:
            raise UserError(entry.result.error)
        if entry.result:
            try:
                with database.opened(entry.cache) as cache:
                    return read(cache)
            except (sqlite3.DatabaseError, msgspec.DecodeError):
                self._schedule.read_afresh(entry)
        raise NotYetError("The run is still being read.")

    def _cached(self, view: Callable[[database.Cache, Any], Any]) -> Callable[[Any, Request], Any]:
        return lambda query, _: self._from_cache(query.run, lambda cache: view(cache, query))

    def _runs(self, query: RunsQuery, _: Request) -> Any:
        self._schedule.notice(self._known(query.watch))
        return self._catalog.changes(query.since)

    def _curves(self, query: CurvesQuery, _: Request) -> Any:
        lines, errors, unread = [], {}, []
        for run in query.runs:
            try:
                lines += self._from_cache(run, lambda cache: lines_of(cache, run, query))  # noqa: B023
            except NotYetError:
                unread.append(run)
            except UserError as error:  # one run must not hide the others
                errors[run] = str(error)
        return {"lines": lines, "errors": errors, "unread": unread}

    @staticmethod
    def _diagnosis(cache: database.Cache, _: RunQuery) -> Any:
        if (content := cache.raw("diagnosis")) is None:
            raise NotYetError("The run is still being diagnosed.")
        return msgspec.Raw(content)

    def _report(self, cache: database.Cache, query: RunQuery) -> Response:
        from stoker.web.report_page import report_page

        page = report_page([msgspec.json.decode(self._diagnosis(cache, query))])
        return HTMLResponse(page, headers=files.naming(f"{query.run}.html", download=True))

    def _csv(self, query: CurvesQuery, _: Request) -> Response:
        own = [self._from_cache(run, lambda cache: tracks_named(cache, query.key)) for run in query.runs]
        runs = [(run, self._catalog.entry(run).cache, found) for run, found in zip(query.runs, own, strict=True)]
        headers = files.naming(f"{query.key.replace('/', '_')}.csv", download=True)
        return StreamingResponse(csv_parts(runs, query), headers=headers, media_type="text/csv")

    def _relabel(self, query: Relabelling, _: Request) -> Any:
        return self._catalog.relabel(self._catalog.entry(query.run), query.add_tags, query.remove_tags, query.notes)

    def _files(self, query: FileQuery, _: Request) -> Any:
        return files.listing(self._catalog.entry(query.run).target, query.path, self._opened.roots)

    def _file(self, query: FileQuery, request: Request) -> Response:
        path = files.file_of(self._catalog.entry(query.run).target, query.path)
        return files.sent(path, query.path, self._opened.roots, query.download, request.headers.get("range", ""))

    def _artifact_file(self, query: ArtifactQuery, request: Request) -> Response:
        path = artifacts.artifact_file(self._opened, query.artifact, query.path)
        return files.sent(path, query.path, self._opened.roots, query.download, request.headers.get("range", ""))
