"""A real `stoker ui` for tests, and runs to show in it."""

import http.client
import json
import os
import socket
import subprocess
from urllib.parse import parse_qs, urlencode, urlsplit

from helpers import STOKER, strict_loads, wait_for

from stoker.common.safetext import strict
from stoker.record.events import FORMAT, Config, Console, Exit, Metrics, Start
from stoker.record.files import append_events
from stoker.record.store import RunInfo

T0 = 1_750_000_000.0


class Server:
    def __init__(self, *arguments, prefix=(), **variables):
        command = [*prefix, *STOKER, "ui", "--port", "0", *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=-1, stderr=-1, text=True, env=os.environ | variables)
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()
        parts = urlsplit(self.url)
        self.port, self.token = parts.port, parse_qs(parts.query).get("token", [""])[0]

    def stop(self):
        self.process.terminate()
        errors = self.process.communicate(timeout=30)[1]
        assert "Traceback" not in errors and "Warning" not in errors, errors

    def request(self, path, body=None, signed=True, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers = {"Authorization": f"Bearer {self.token}"} | headers if signed else headers
        headers = {"Content-Type": "application/json"} | headers if body is not None else headers
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def _answer(self, path, body, status):
        response = wait_for(lambda: (got := self.request(path, body)).status != 202 and got)
        assert response.status == status, response.body
        return strict_loads(response.body) if "json" in response.getheader("Content-Type") else response.body

    def get(self, route, status=200, **query):
        return self._answer(f"/api/{route}?{urlencode(query, doseq=True)}", None, status)

    def post(self, route, status=200, **body):
        return self._answer(f"/api/{route}", body, status)

    def row(self, key, holds=lambda row: row["error"] or (row["read"] == 1 and row.get("verdict"))):
        def found():
            return next((row for row in self.get("runs", watch=key)["runs"] if row["key"] == key and holds(row)), None)

        return wait_for(found, 60)

    def lines(self, run, key, **query):
        return self.post("curves", runs=[run], key=key, **query)["lines"]

    def whole_log(self, run, **query):
        lines, page = [], {"ended": False}
        while not page["ended"]:
            page = self.get("log", run=run, **query | ({"start": page["next"]} if "next" in page else {}))
            lines = page["lines"] + lines if query.get("backward") else lines + page["lines"]
        return lines


def readings(values, first=0, key="loss", began=T0):
    """A step a second."""
    return [Metrics(began + step, strict({key: float(value)}), step) for step, value in enumerate(values, first)]


def printed(texts, began=T0):
    return [Console(began + second, "stdout", text) for second, text in enumerate(texts)]


def write_run(store, name, events=(), lines=(), attempt=1, rank=0, config=None, outcome="finished", **labels):
    """With no outcome it is running, as this process."""
    run = store.open_run(RunInfo(name, **{"project": "p"} | labels))
    (folder := run.attempt(attempt)).path.mkdir(exist_ok=True)
    times = [event.time for event in (*events, *lines)] or [T0]
    start = Start(min(times), FORMAT, socket.gethostname(), os.getpid())
    ending = [Exit(max(times), outcome)] if outcome else []
    append_events(folder.events_file(rank), [start, Config(start.time, config or {}), *events, *ending])
    append_events(folder.console_file(rank), [start, *lines])
    return run
