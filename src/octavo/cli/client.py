"""Talks to a running server of OpenAI's API."""

from __future__ import annotations

import json
import os
import urllib.error
import urllib.request
from collections.abc import Generator
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any, cast
from urllib.parse import urlsplit

from octavo.cli.terminal import Piece, printable
from octavo.config.arguments import option, secret
from octavo.errors import ConfigurationError, GenerationError, InvalidRequestError

_DEFAULT_URL = "http://localhost:8000/v1"
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_GREETING_SECONDS = 30
_ERROR_BYTES = 4096


@dataclass(kw_only=True)
class ClientOptions:
    url: str = option(_DEFAULT_URL, "The server's base URL.")
    model_name: str | None = option(
        None, "The model to ask. Default: the first that generates text, a loaded one if any."
    )
    api_key: str | None = secret("The server's key. Default: OPENAI_API_KEY, or VLLM_API_KEY.")


class Client:
    def __init__(self, options: ClientOptions) -> None:
        """Reaches the server once, so that a wrong address or key shows before the user types."""
        url = options.url.rstrip("/") if "://" in options.url else f"http://{options.url.rstrip('/')}"
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ConfigurationError(f"--url must look like {_DEFAULT_URL}, but is {options.url!r}.")
        self._url = url if parts.path else f"{url}/v1"
        given = options.api_key or os.environ.get("OPENAI_API_KEY") or os.environ.get("VLLM_API_KEY") or ""
        self._key = given.strip()
        if not self._key.isprintable():
            raise ConfigurationError("The API key has a line break or a control character in it.")
        proxies: dict[str, str] | None = {} if parts.hostname in _LOOPBACK_HOSTS else None
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
        try:
            with self._open("/models", None, _GREETING_SECONDS) as response:
                self._model = options.model_name or min(json.load(response)["data"], key=_rank)["id"]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            if isinstance(error, ConfigurationError):
                raise
            raise ConfigurationError(
                f"{self._url}/models lists no model. Check --url, or run `octavo pull`."
            ) from error

    def stream(self, route: str, body: dict[str, Any]) -> Generator[Piece, None, None]:
        """A refusal raises InvalidRequestError at once. Closing the generator aborts the request."""
        return _pieces(self._open(route, {"model": self._model, "stream": True, **body}, None))

    def _open(self, route: str, body: dict[str, Any] | None, timeout: float | None) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + route, data, {"content-type": "application/json"})
        if self._key:
            # A redirect must not carry the key to another host. Headers are written as Latin-1.
            request.add_unredirected_header("authorization", f"Bearer {self._key.encode().decode('latin-1')}")
        try:
            return cast(HTTPResponse, self._opener.open(request, timeout=timeout))
        except urllib.error.HTTPError as error:
            with error:
                message = _error_message(error.read(_ERROR_BYTES))
            if error.code == 400:
                raise InvalidRequestError(message) from None
            if error.code == 401:
                raise ConfigurationError(f"{self._url} wants a valid key. Give it with --api-key.") from None
            raise ConfigurationError(f"{self._url}{route} answered {error.code}: {message}") from None
        except (OSError, HTTPException) as error:
            raise ConfigurationError(
                f"No server answers at {self._url}: {printable(str(getattr(error, 'reason', error)))}. Start one with "
                "`octavo serve MODEL`, name another with --url, or run a model here with `octavo chat MODEL`."
            ) from error


def _rank(card: dict[str, Any]) -> tuple[bool, bool]:
    return "completion" not in card.get("capabilities", ["completion"]), card.get("status") != "loaded"


def _pieces(response: HTTPResponse) -> Generator[Piece, None, None]:
    try:
        with response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                event = json.loads(data)
                if "error" in event:
                    raise GenerationError(_error_message(data))
                for choice in event["choices"]:
                    delta = choice.get("delta") or {}
                    reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
                    yield Piece(
                        choice.get("text") or delta.get("content") or "", choice.get("finish_reason"), reasoning
                    )
    except (OSError, HTTPException, ValueError, LookupError) as error:
        raise GenerationError(f"The server's stream broke off: {error!r}") from error
    raise GenerationError("The server closed the stream before its end.")


def _error_message(body: bytes) -> str:
    text = body.decode(errors="replace")
    try:
        reply = json.loads(text)
        # Old servers give the error flat.
        text = str(reply.get("error", reply)["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        text = text[:200]
    return printable(text)
