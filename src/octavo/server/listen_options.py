"""Where the server listens, whom it admits and what it logs of that. It loads nothing heavy."""

from __future__ import annotations

import os
import ssl
from dataclasses import dataclass, field
from typing import Literal, NoReturn

from octavo.config.arguments import option, secret
from octavo.config.validation import check_fields
from octavo.errors import ConfigurationError


@dataclass(kw_only=True)
class ListenOptions:
    host: str = field(
        default_factory=lambda: os.environ.get("OCTAVO_HOST") or "127.0.0.1",
        metadata={"help": "The address; 0.0.0.0 admits other machines. Default: OCTAVO_HOST, or 127.0.0.1."},
    )
    port: int = option(8000, "0 takes any free port.")
    uds: str | None = option(None, "The path of a Unix socket to listen on, in place of the host and port.")
    root_path: str | None = option(None, "The path under which a proxy exposes the server.")
    disable_fastapi_docs: bool = option(False, "Serve neither /openapi.json nor /docs, whose page uses a CDN.")
    api_key: list[str] | None = secret("Requests must bring one of these keys. Default: VLLM_API_KEY, or none.")
    max_header_bytes: int = option(65536, "The most that a request's line and headers may take.", minimum=1024)
    shutdown_timeout: float = option(20.0, "Seconds that running requests get to finish after SIGTERM.", minimum=0)

    allowed_origins: list[str] | None = option(
        None, "The web apps that may call the server and the proxies before it, as origins, or *. Default: none."
    )
    allowed_methods: list[str] | None = option(None, "The methods that those origins may use. Default: all.")
    allowed_headers: list[str] | None = option(None, "The headers that those origins may send. Default: all.")
    allow_credentials: bool = option(False, "Let those origins send cookies and other credentials.")

    ssl_certfile: str | None = option(None, "The PEM certificate chain. Turns on HTTPS.")
    ssl_keyfile: str | None = option(None, "The PEM private key, if it is not in the certificate's file.")
    ssl_ca_certs: str | None = option(None, "The PEM authorities that sign clients' certificates.")
    ssl_cert_reqs: Literal[0, 1, 2] = option(0, "A client's certificate is not asked for (0), optional or required.")
    ssl_ciphers: str | None = option(None, "The ciphers for TLS 1.2, in OpenSSL's notation.")

    enable_request_id_headers: bool = option(False, "Give each reply an X-Request-Id: the request's, or a new one.")
    uvicorn_log_level: Literal["trace", "debug", "info", "warning", "error", "critical"] | None = option(
        None, "The level of the HTTP server's log. Default: that of --log-level."
    )
    disable_uvicorn_access_log: bool = option(False, "Do not log a line for each HTTP request.")
    disable_access_log_for_endpoints: str | None = option(None, "Paths to leave out of that log, as /health,/metrics.")

    def __post_init__(self) -> None:
        check_fields(self)
        if self.api_key is None and (key := os.environ.get("VLLM_API_KEY")):
            self.api_key = [key]
        if self.api_key is not None:
            if not all(isinstance(key, str) for key in self.api_key):
                raise ConfigurationError("Each key of --api-key must be a string. Put quotes around it.")
            # HTTP drops the space around a header, so a key that kept it could never match.
            self.api_key = [key.strip() for key in self.api_key]
            if not (self.api_key and all(self.api_key)):
                raise ConfigurationError("The API key is empty. Give a key, or leave it out to admit everyone.")
        if self.allowed_origins is not None:
            # As a browser writes them.
            self.allowed_origins = [str(origin).lower().rstrip("/") for origin in self.allowed_origins]
        if self.root_path is not None:
            self.root_path = f"/{self.root_path.strip('/')}".rstrip("/")
        for needed, names in (
            ("allowed_origins", ("allowed_methods", "allowed_headers", "allow_credentials")),
            ("ssl_certfile", ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")),
            ("ssl_ca_certs", ("ssl_cert_reqs",)),
        ):
            for name in names:
                if getattr(self, name) and not getattr(self, needed):
                    raise ConfigurationError(f"--{name} needs --{needed} as well.".replace("_", "-"))

    def load_tls(self) -> ssl.SSLContext | None:
        if self.ssl_certfile is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.VerifyMode(self.ssl_cert_reqs)
        culprit = f"--ssl-certfile {self.ssl_certfile} with the key in {self.ssl_keyfile or 'that file'}"
        try:
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, _refuse_encrypted_key)
            if self.ssl_ca_certs:
                culprit = f"--ssl-ca-certs {self.ssl_ca_certs}"
                context.load_verify_locations(self.ssl_ca_certs)
            if self.ssl_ciphers:
                culprit = f"--ssl-ciphers {self.ssl_ciphers}"
                context.set_ciphers(self.ssl_ciphers)
        except OSError as error:
            raise ConfigurationError(
                f"Cannot use {culprit}: {error}. The files must be PEM, and the key must be the certificate's."
            ) from error
        return context


def _refuse_encrypted_key() -> NoReturn:
    """OpenSSL would otherwise wait for a passphrase on the terminal."""
    raise ConfigurationError("The TLS key is encrypted. Decrypt it with `openssl pkey -in KEY -out NEW_KEY`.")
