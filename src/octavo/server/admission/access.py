"""API keys, the rules for web pages, CORS and request ids, as plain ASGI wrappers."""

from __future__ import annotations

import hashlib
import hmac
import re
import uuid
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.errors import EngineDeadError
from octavo.server.admission.sites import SiteRules
from octavo.server.errors import MESSAGES_URL, describe_error, in_protocol_form
from octavo.server.listen_options import ListenOptions

# Probes and scrapers bring no key. Any other path is guarded, so a new route cannot be forgotten.
_OPEN_PATHS = ("/health", "/health_generate", "/ping", "/metrics")
_REQUEST_ID_HEADER = b"x-request-id"
_REQUEST_ID = re.compile(rb"[ -~]{1,256}")


def control_access(
    app: ASGIApp, options: ListenOptions, bound_address: str | None = None, page_paths: tuple[str, ...] = ()
) -> ASGIApp:
    if options.api_key:
        app = _KeyGuard(app, options, page_paths)
    if options.allowed_origins:
        # Outside the guard: a preflight has no key, and a page must be able to read a 401.
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=[method.upper() for method in options.allowed_methods or ["*"]],
            allow_headers=options.allowed_headers or ["*"],
            allow_credentials=options.allow_credentials,
            expose_headers=["X-Request-Id"] if options.enable_request_id_headers else [],
        )
    if not options.api_key and "*" not in (options.allowed_origins or ()):
        app = _SiteGuard(app, options, SiteRules(options, bound_address))
    return _RequestIds(app) if options.enable_request_id_headers else app


def refusal(scope: Scope, options: ListenOptions, status: int, message: str) -> Response:
    """An error in the route's protocol, from outside the app."""
    _, body = describe_error(EngineDeadError(message) if status == 503 else HTTPException(status, message))
    return JSONResponse(in_protocol_form(_route_path(scope, options), status, body), status)


def _route_path(scope: Scope, options: ListenOptions) -> str:
    path: str = scope["path"]
    root = options.root_path or ""
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class _SiteGuard:
    def __init__(self, app: ASGIApp, options: ListenOptions, rules: SiteRules) -> None:
        self._app, self._options, self._rules = app, options, rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        reason = self._rules.refusal_reason(headers.get("host"), headers.get("origin"))
        app = self._app if reason is None else refusal(scope, self._options, 403, reason)
        await app(scope, receive, send)


class _KeyGuard:
    def __init__(self, app: ASGIApp, options: ListenOptions, page_paths: tuple[str, ...]) -> None:
        self._app, self._options = app, options
        keys, root_path = options.api_key or (), options.root_path or ""
        # Digests have one length, so the comparison's time tells nothing of a key's.
        self._digests = [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys]
        self._open_paths = {root + path for root in ("", root_path) for path in _OPEN_PATHS + page_paths}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in self._open_paths or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            await self._unauthorized(scope)(scope, receive, send)

    def _unauthorized(self, scope: Scope) -> Response:
        if _route_path(scope, self._options).startswith(MESSAGES_URL):
            response = refusal(scope, self._options, 401, "The request has no valid key. Send one in `x-api-key`.")
        else:
            response = JSONResponse({"error": "Unauthorized"}, 401)
        response.headers["www-authenticate"] = "Bearer"
        return response

    def _has_key(self, scope: Scope) -> bool:
        given = [hashlib.sha256(key).digest() for key in request_keys(scope)]
        # A sum makes every comparison, whichever key matches.
        return sum(hmac.compare_digest(one, digest) for one in given for digest in self._digests) > 0


def owner_of(scope: Scope) -> bytes:
    """The same for requests that bring the same keys."""
    return hashlib.sha256(b"\n".join(sorted(set(request_keys(scope))))).digest()


def request_keys(scope: Scope) -> Iterator[bytes]:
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
