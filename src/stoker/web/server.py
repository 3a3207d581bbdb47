"""Starting the workspace's server."""

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass

from stoker.common.errors import UserError
from stoker.web.cache.location import CacheFolder
from stoker.web.indexing.process import WorkerProcess
from stoker.web.indexing.tasks import Reader
from stoker.web.opened import Opened

DEFAULT_PORT = 8642
_PORTS_TRIED = 50
_MAX_CONNECTIONS = 200


@dataclass(frozen=True)
class Address:
    host: str
    port: int | None  # None for the first free one
    token: str | None
    allowed_hosts: tuple[str, ...]
    base_path: str


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for tried in [*range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TRIED), 0] if port is None else [port]:
        try:
            listener = socket.create_server((host, tried), family=family)
        except OSError as error:
            if port is not None or error.errno != errno.EADDRINUSE:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
                raise UserError(f"Cannot listen on {host} port {tried}: {reason}.") from error
        else:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
    raise AssertionError


def serve(opened: Opened, address: Address, reader: Reader, announce: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM."""
    listener, folder = _listen(address.host, address.port), CacheFolder(f"{opened.roots} {opened.names} {reader}")
    workers = [WorkerProcess(), WorkerProcess()]
    workers[0].start()  # it loads while this process does
    from stoker.web.catalog import Catalog
    from stoker.web.schedule import Schedule

    schedule = Schedule(catalog := Catalog(opened, folder), workers, reader)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        stack.callback(schedule.stop)
        schedule.start()
        import uvicorn
        from starlette.applications import Starlette

        from stoker.web.guard import LOOPBACK_NAMES, Access, Guard
        from stoker.web.routes import Api

        everywhere = address.host in ("0.0.0.0", "::")
        shown = socket.gethostname() if everywhere else address.host
        hosts = frozenset(name.lower() for name in (*address.allowed_hosts, *({shown} - LOOPBACK_NAMES)))
        app = Guard(
            Starlette(routes=Api(catalog, schedule).routes()),
            Access(address.token, hosts, address.base_path),
        )
        threading.Thread(target=folder.remove_unused_neighbours, daemon=True).start()
        quiet = {"log_level": "error", "access_log": False, "server_header": False, "proxy_headers": False}
        plain = {"lifespan": "off", "ws": "none", "loop": "asyncio", "http": "h11", "timeout_graceful_shutdown": 1}
        config = uvicorn.Config(app, limit_concurrency=_MAX_CONNECTIONS, **quiet, **plain)  # type: ignore[arg-type]
        place = f"[{shown}]" if ":" in shown else shown
        query = f"?token={address.token}" if address.token else ""
        announce(f"http://{place}:{listener.getsockname()[1]}{address.base_path}/{query}")
        uvicorn.Server(config).run([listener])
