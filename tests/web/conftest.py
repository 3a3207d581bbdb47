import shutil
from urllib.parse import urlsplit

import pytest
from helpers import need
from playwright.sync_api import expect, sync_playwright
from workspace import Server

expect.set_options(timeout=30_000)


@pytest.fixture
def serve():
    servers = []
    yield lambda *arguments, **options: servers.append(Server(*arguments, **options)) or servers[-1]
    for server in servers:
        if server.process.returncode is None:
            server.stop()


@pytest.fixture(scope="module")
def browser():
    need(program := shutil.which("chromium"), "needs Chromium on the PATH")
    with sync_playwright() as playwright:
        # Playwright turns off Chromium's own background requests. The rule stops any that it does not know of.
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def page(browser, serve):
    """It fails the test if it logs an error, opens a dialog, or asks anything of another host."""
    with browser.new_context(viewport={"width": 1400, "height": 900}, timezone_id="UTC") as context:
        page, hosts = context.new_page(), set()
        page.errors = []
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(error.stack))
        page.on("dialog", lambda dialog: page.errors.append(dialog.message) or dialog.dismiss())
        context.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        yield page
        assert page.errors == []
        assert len(hosts - {""}) <= 1 and all(host.startswith("127.0.0.1:") for host in hosts - {""})
