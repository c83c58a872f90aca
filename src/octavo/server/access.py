"""API keys, CORS and request ids, as plain ASGI wrappers. One that is off is not in the way of a request."""

from __future__ import annotations

import hashlib
import hmac
import re
import uuid
from collections.abc import Iterator, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.server.listen_options import ListenOptions

# Probes and scrapers bring no key. Any other path is guarded, so a new route cannot be forgotten.
_OPEN_PATHS = ("/health", "/ping", "/metrics")
_REQUEST_ID_HEADER = b"x-request-id"
_REQUEST_ID = re.compile(rb"[ -~]{1,256}")


def control_access(app: ASGIApp, options: ListenOptions) -> ASGIApp:
    if options.api_key:
        app = _KeyGuard(app, options.api_key, options.root_path or "")
    if options.allowed_origins:
        # Outside the guard: a preflight has no key, and a page must be able to read a 401.
        app = CORSMiddleware(
            app,
            allow_origins=[origin.rstrip("/") for origin in options.allowed_origins],
            allow_methods=[method.upper() for method in options.allowed_methods or ["*"]],
            allow_headers=options.allowed_headers or ["*"],
            allow_credentials=options.allow_credentials,
            expose_headers=["X-Request-Id"] if options.enable_request_id_headers else [],
        )
    return _RequestIds(app) if options.enable_request_id_headers else app


class _KeyGuard:
    def __init__(self, app: ASGIApp, keys: Sequence[str], root_path: str) -> None:
        self._app = app
        # Digests have one length, so the comparison's time tells nothing of a key's.
        self._digests = [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys]
        self._open_paths = {root + path for root in ("", root_path) for path in _OPEN_PATHS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in self._open_paths or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, 401, {"www-authenticate": "Bearer"})(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        offered = [hashlib.sha256(key).digest() for key in _offered_keys(scope)]
        # A sum makes every comparison, whichever key matches.
        return sum(hmac.compare_digest(one, digest) for one in offered for digest in self._digests) > 0


def _offered_keys(scope: Scope) -> Iterator[bytes]:
    headers = dict(scope["headers"])
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield key.strip()
    if b"x-api-key" in headers:
        yield headers[b"x-api-key"].strip()


class _RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(_REQUEST_ID_HEADER, b"").strip()
        request_id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex.encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (_REQUEST_ID_HEADER, request_id)]}
            await send(message)

        await self._app(scope, receive, send_with_id)
