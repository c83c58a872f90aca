"""Serves the chat page at `/`, and its files."""

from __future__ import annotations

from pathlib import Path
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

_FOLDER = Path(__file__).with_name("static")
# Not from `mimetypes`: Windows's registry can call a script plain text, which a browser then refuses to run.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}
# The empty path is `--root-path` with no trailing slash.
_INDEX_PATHS = ("/", "")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    # A browser would otherwise look up the host of each link that a model writes.
    "x-dns-prefetch-control": "off",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    # After an upgrade, old and new modules must not mix.
    "cache-control": "no-cache",
}

# These need no key, since the page must load in order to ask for one.
PAGE_PATHS = (*_INDEX_PATHS, *(f"/chat-page/{name}" for name in _FILES))


def add_routes(app: FastAPI) -> None:
    index = (_FOLDER / "index.html").read_text("utf-8")
    contents = {name: path.read_bytes() for name, path in _FILES.items()}

    async def show_page(request: Request) -> Response:
        # A relative address would miss the root path wherever the page's own has no trailing slash.
        root = quote(request.scope.get("root_path", "")) or "."
        return Response(index.replace("{root}", root), headers=_HEADERS, media_type="text/html")

    async def show_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], headers=_HEADERS, media_type=_MEDIA_TYPES[_FILES[name].suffix])

    for path in _INDEX_PATHS:
        app.add_api_route(path, show_page, methods=["GET", "HEAD"], include_in_schema=False)
    app.add_api_route("/chat-page/{name}", show_file, methods=["GET", "HEAD"], include_in_schema=False)
