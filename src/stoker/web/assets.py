"""The pages' own files. They are few and small, so they are served from memory."""

import base64
import gzip
import hashlib
import re
from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_STATIC = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@cache
def _files() -> dict[str, Path]:
    return {file.relative_to(_STATIC).as_posix(): file for file in sorted(_STATIC.rglob("*")) if file.suffix in _TYPES}


@cache
def page(name: str) -> str:
    """The modules are named in advance, or each level of imports would cost a round trip through the tunnel."""
    modules = (f'<link rel="modulepreload" href="static/{name}">' for name in _files() if name.endswith("js"))
    return (_STATIC / name).read_text("utf-8").replace("<!-- modules -->", "\n".join(modules))


def content_policy() -> str:
    """The only inline script is the import map."""
    import_map = re.findall(r'<script type="importmap">(.*?)</script>', page("index.html"), re.S)[0]
    digest = base64.b64encode(hashlib.sha256(import_map.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; img-src 'self'; media-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'self'"
    )


@cache
def _content(file: Path, zipped: bool) -> tuple[bytes, str]:
    content = file.read_bytes()
    return gzip.compress(content, 1) if zipped else content, f'W/"{hashlib.sha256(content).hexdigest()[:16]}"'


async def index(request: Request) -> Response:
    return HTMLResponse(page("index.html"))


async def asset(request: Request) -> Response:
    if (file := _files().get(request.path_params["name"])) is None:
        return Response(status_code=404)
    content, tag = _content(file, zipped := "gzip" in request.headers.get("accept-encoding", ""))
    if request.headers.get("if-none-match") == tag:
        return Response(status_code=304, headers={"ETag": tag})
    return Response(content, 200, {"ETag": tag} | ({"Content-Encoding": "gzip"} if zipped else {}), _TYPES[file.suffix])
