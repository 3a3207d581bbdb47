import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from helpers import script, stoker


@pytest.fixture
def hook(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.bodies += [body] * (server.status == 200)
            self.send_response(server.status)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.bodies, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}/secret"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


@pytest.fixture
def live_run():
    code = """
        wandb.init(id='r')
        for n in range(9): wandb.log({'loss': 5.0 - n if n < 4 else float('nan')})
        wandb.alert('Look', '<!channel> $(touch hacked)')
        print('up'); input()
    """
    process = script(code)
    process.stdout.readline()
    yield process
    process.kill()
    process.communicate()


def test_each_finding_is_sent_once_and_a_failed_delivery_is_tried_again(hook, live_run):
    hook.status = 500
    assert "secret" not in stoker("watch", "--once", "--webhook", hook.url, status=1).stderr
    hook.status = 200
    for _ in range(2):
        stoker("watch", "--once", "--webhook", hook.url)
    assert [(body["kind"], body["run"], body["outcome"]) for body in hook.bodies] == [
        ("nan-loss", "r", "running"),
        ("alert", "r", "running"),
    ]


def test_slack_and_a_command_get_a_logs_text_as_text(hook, live_run):
    stoker("watch", "r", "--once", "--webhook", hook.url, "--slack", "--command", "sh -c 'cat >> news'")
    assert "&lt;!channel&gt;" in hook.bodies[1]["text"] and not Path("hacked").exists()
    assert [json.loads(line)["kind"] for line in Path("news").read_text().splitlines()] == ["nan-loss", "alert"]


def test_a_killed_run_is_news():
    script("wandb.init(id='r'); os.kill(os.getpid(), 9)").communicate()
    assert "default/r: dead" in stoker("watch", "--once").stdout
