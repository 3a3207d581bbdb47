"""The workspace on 1,000 runs, ten million points and five million lines, and its cold start beside TensorBoard's.

Needs `make peer` and Chromium. TensorBoard is kept off the network:

    unshare -rn sh -c 'ip link set lo up; .venv/bin/python benchmarks/workspace.py FOLDER'
"""

import argparse
import contextlib
import gzip
import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

import psutil
import workspace_data as data
from playwright.sync_api import sync_playwright

PORT = 8790
TENSORBOARD = Path(__file__).parent.parent / ".venv-peer/bin/tensorboard"
DRAWN = ".canvas:not([data-lines='0'])[data-lines]"
SHOWN = """(selector) => new Promise(function look(done) {
    document.querySelector(selector) ? requestAnimationFrame(() => setTimeout(done)) : setTimeout(look, 20, done);
})"""  # Playwright's own wait looks only twice a second
LONG_TASKS = """window.longest = 0; new PerformanceObserver((list) => list.getEntries().forEach((task) =>
    (window.longest = Math.max(window.longest, task.duration)))).observe({ type: "longtask" })"""


def fetch(path, **query):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT)) as connection:
        connection.request("GET", f"{path}?{urlencode(query)}", headers={"Accept-Encoding": "gzip"})
        body = (response := connection.getresponse()).read()
    return lambda: json.loads(gzip.decompress(body) if response.getheader("Content-Encoding") else body)


def wait_until(holds, pause=0.05):
    while True:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if holds():
                return
        time.sleep(pause)


@contextlib.contextmanager
def running(*command, **variables):
    server = psutil.Popen(list(map(str, command)), env=os.environ | variables, stdout=-3, stderr=subprocess.DEVNULL)
    try:
        yield server
    finally:
        for process in (family := [server, *server.children(recursive=True)]):
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=2)


def cold_stoker(folder, path):
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return running(
        sys.executable, "-m", "stoker", "ui", path, "--no-token", "--port", PORT, STOKER_CACHE=str(folder / "cache")
    )


def stoker_start(page, folder, alone):
    """Seconds to the first chart, and to the long run's whole curve."""
    server, began = cold_stoker(folder, folder / ("store/long/long" if alone else "store")), time.perf_counter()
    with server:
        wait_until(lambda: socket.create_connection(("127.0.0.1", PORT)).close() or True, 0.01)
        page.goto(f"http://127.0.0.1:{PORT}/", wait_until="commit")
        page.evaluate(SHOWN, DRAWN)
        first, last = time.perf_counter() - began, data.LONG_STEPS - 1
        wait_until(
            lambda: fetch("/api/curves", runs="long/long", key="train/loss", low=last)()["lines"][0]["x"][-1] == last,
            0.25,
        )
        return first, time.perf_counter() - began


def tensorboard_start(page, folder, alone):
    """Its page shows nothing if it is opened before any data is loaded, so that is waited for."""
    logs, began = folder / ("tensorboard/long" if alone else "tensorboard"), time.perf_counter()
    with running(TENSORBOARD, "--logdir", logs, "--host", "127.0.0.1", "--port", PORT, "--load_fast", "true"):
        wait_until(lambda: any(fetch("/data/plugin/scalars/tags")().values()), 0.1)
        page.goto(f"http://127.0.0.1:{PORT}/#timeseries", wait_until="commit")
        page.evaluate(SHOWN, "scalar-card line-chart :is(canvas, svg path)")
        first, run = time.perf_counter() - began, "." if alone else "long"
        wait_until(
            lambda: fetch("/data/plugin/scalars/scalars", run=run, tag="train/loss")()[-1][1] == data.LONG_STEPS - 1,
            0.25,
        )
        return first, time.perf_counter() - began


def cold_starts(browser, folder, rounds):
    print("| Cold start | Stoker | TensorBoard | Times sooner |\n|---|---|---|---|")
    for alone, label in ((False, "1,000 runs"), (True, "The long run alone")):
        turns = []
        for _ in range(rounds):
            for start in (stoker_start, tensorboard_start):
                with browser.new_page(viewport={"width": 1440, "height": 900}) as page:
                    turns.append(start(page, folder, alone))
        for index, what in enumerate(("first chart", "the long run's last reading")):
            ours, theirs = ([turn[index] for turn in turns[side::2]] for side in (0, 1))
            ratio = median(b / a for a, b in zip(ours, theirs, strict=True))
            print(f"| {label}: {what} | {median(ours):.1f} s | {median(theirs):.1f} s | {ratio:.1f} |", flush=True)


@contextlib.contextmanager
def peaks(server, label):
    """Of the server and its workers together."""
    most, done = [0, 0], threading.Event()

    def watch():
        while not done.wait(0.05):
            with contextlib.suppress(psutil.Error):
                family = [server, *server.children()]
                most[0] = max(most[0], sum(process.memory_info().rss for process in family))
                most[1] = max(most[1], sum(process.num_fds() for process in family))

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    print(f"{label}: at most {most[0] / 1e6:.0f} MB and {most[1]} open files", flush=True)


def read_everything(label):
    began = time.perf_counter()
    wait_until(lambda: (runs := fetch("/api/runs")()["runs"]) and all(run.get("verdict") for run in runs), 1)
    print(f"{label}: read and diagnosed in {time.perf_counter() - began:.0f} s", flush=True)


def timed(label, path, query):
    seconds = []
    for _ in range(30):
        asked, began = query(), time.perf_counter()
        answer = fetch(path, **asked)
        seconds.append(time.perf_counter() - began)
        assert not answer().get("error"), answer()
    print(f"| {label} | {1e3 * median(seconds):.0f} ms | {1e3 * max(seconds):.0f} ms |", flush=True)


def warm_requests(curve, key, log):
    rng, chart = random.Random(0), {"runs": curve, "key": key, "points": 800}
    timed("The run table", "/api/runs", dict)
    timed("A million-point chart", "/api/curves", lambda: chart)
    timed(
        "The same, zoomed at random",
        "/api/curves",
        lambda: chart | {"low": (low := rng.randrange(9 * 10**5)), "high": low + 10 ** rng.uniform(2, 6)},
    )
    timed("A page of the log, anywhere", "/api/log", lambda: {"run": log, "start": rng.randrange(data.LOG_LINES)})
    timed("From a point to its log line", "/api/moment", lambda: {"run": log, "key": key, "x": rng.randrange(500)})
    began, page = time.perf_counter(), {"next": 0, "ended": False}
    while not page["ended"]:
        page = fetch("/api/log", run=log, start=page["next"], search="no such words")()
    print(f"A search through the whole log: {time.perf_counter() - began:.1f} s")


def many_charts(browser):
    with browser.new_page(viewport={"width": 1440, "height": 900}) as page:
        page.goto(f"http://127.0.0.1:{PORT}/#project=wide")
        page.wait_for_selector(DRAWN)
        page.wait_for_timeout(2000)
        page.evaluate(LONG_TASKS)
        assert page.locator(".panel").count() == data.WIDE_KEYS
        page.mouse.move(800, 500)
        screens = []
        for index in range(9, data.WIDE_KEYS, 9):
            name = (panel := page.locator(".panel").nth(index)).get_attribute("aria-label")
            began = time.perf_counter()
            panel.evaluate("(panel) => panel.scrollIntoView()")
            page.evaluate(SHOWN, f'[aria-label="{name}"] {DRAWN}')
            screens.append(time.perf_counter() - began)
        page.get_by_label("Smoothing").fill("0.8")
        page.get_by_text("Log scale").click()
        page.wait_for_timeout(1000)
        print(
            f"200 charts of 10 runs: a new screenful in {median(screens):.2f} s; "
            f"longest task {page.evaluate('longest'):.0f} ms"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For 3 GB of generated runs and their cache. It is reused.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("cold", "warm", "plain"))
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex() if name != "lo" and psutil.net_if_stats()[name].isup]:
        sys.exit(__doc__)
    if not ((folder := options.folder.absolute()) / "written").exists():
        data.write_everything(folder)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        if options.only in (None, "cold"):
            cold_starts(browser, folder, options.rounds)
        if options.only in (None, "warm"):
            with cold_stoker(folder, folder / "store") as server, peaks(server, "The store"):
                read_everything("The store")
                warm_requests("long/long", "train/loss", "logs/chatty")
                many_charts(browser)
        if options.only in (None, "plain"):
            with cold_stoker(folder, log := folder / "plain.log") as server, peaks(server, "The plain log"):
                read_everything("The plain log")
                warm_requests(log, "loss", log)


if __name__ == "__main__":
    main()
