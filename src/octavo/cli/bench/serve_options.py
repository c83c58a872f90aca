"""The flags of `octavo bench serve`."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from octavo.cli.bench.options import given
from octavo.cli.command_line import UsageError
from octavo.config.arguments import option, secret
from octavo.config.validation import check_fields

METRICS = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2el": "End-to-end latency",
}


@dataclass(kw_only=True)
class TargetOptions:
    backend: Literal["openai", "vllm", "openai-chat"] | None = option(
        None, "openai and vllm mean completions. Default: the one that --endpoint implies, or openai."
    )
    base_url: str | None = option(None, "The server's URL, in place of the host and port.")
    host: str | None = option(None, "Default: 127.0.0.1.")
    port: int | None = option(None, "Default: 8000.")
    endpoint: str | None = option(None, "The route. Default: /v1/completions, or /v1/chat/completions.")
    api_key: str | None = secret("The server's key. Default: OPENAI_API_KEY, or VLLM_API_KEY.")
    header: list[str] | None = option(None, "Further headers, each as NAME=VALUE.")
    model: str | None = option(None, "The model to ask. Default: the first that the server lists.")
    served_model_name: str | None = option(None, "The name that requests carry, if not --model.")
    tokenizer: str | None = option(None, "A Hugging Face name, a folder or a GGUF file. Default: the model.")
    trust_remote_code: bool = option(False, "Has no effect, since no tokenizer's code is run.")
    text_prompts: bool = option(False, "Send no token ids, for a server that takes only text.")
    extra_body: dict[str, Any] | None = option(None, "Further fields for each request.")
    ready_check_timeout_sec: float = option(0.0, "Wait this long for the server to list its models.", minimum=0)
    request_timeout_sec: float = option(21600.0, "A request fails when it has taken this long.", minimum=0.001)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.base_url is not None and (others := given(self, ("host", "port"))):
            raise UsageError(f"--base-url and {others[0]} both name the server. Give one.")
        route = (self.endpoint or "").rstrip("/")
        if route.endswith("completions") and route.endswith("chat/completions") != self.is_chat:
            raise UsageError(f"--backend {self.backend} does not go with --endpoint {self.endpoint}. Drop one.")
        self.url("/")
        self.headers()

    @property
    def is_chat(self) -> bool:
        if self.backend is None:
            return (self.endpoint or "").rstrip("/").endswith("chat/completions")
        return self.backend == "openai-chat"

    @property
    def request_url(self) -> str:
        return self.url(self.endpoint or ("/v1/chat/completions" if self.is_chat else "/v1/completions"))

    def url(self, route: str) -> str:
        host = (self.host or "127.0.0.1").strip("[]")
        port = 8000 if self.port is None else self.port
        base = (self.base_url or (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")).rstrip("/")
        base = base if "://" in base else f"http://{base}"
        try:
            parts = urlsplit(base)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UsageError(f"{base!r} is not a server's address. Give one such as --base-url http://127.0.0.1:8000")
        route = f"/{route.lstrip('/')}"
        # OpenAI's clients count /v1 as part of the base URL, and vLLM's benchmark as part of the route.
        return (base.removesuffix("/v1") if route.startswith("/v1/") else base) + route

    def headers(self) -> dict[str, str]:
        headers = {"content-type": "application/json"}
        if key := (self.api_key or os.environ.get("OPENAI_API_KEY") or os.environ.get("VLLM_API_KEY") or "").strip():
            headers["authorization"] = f"Bearer {key}"
        headers |= {name.lower(): value for name, value in _pairs("--header", self.header).items()}
        for name, value in headers.items():
            if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isprintable()):
                raise UsageError(f"The header {name!r} has a character that HTTP does not allow.")
        return headers


@dataclass(kw_only=True)
class TrafficOptions:
    request_rate: float = option(math.inf, "Requests a second. At inf, all are due at once.")
    burstiness: float = option(1.0, "1 is a Poisson process, less is burstier, and inf is evenly spaced.")
    max_concurrency: int | None = option(None, "The most requests in flight. Default: no limit.", minimum=1)
    seed: int = option(0, "Seeds the prompts and their arrival.")

    def __post_init__(self) -> None:
        check_fields(self)
        if not (self.request_rate > 0 and self.burstiness > 0):
            raise UsageError("--request-rate and --burstiness must be above 0.")


@dataclass(kw_only=True)
class ResultOptions:
    percentile_metrics: str = option(",".join(METRICS), "The times to report.")
    metric_percentiles: str = option("99", "The percentiles to report beside the mean and the median, as 90,99.9.")
    disable_tqdm: bool = option(False, "Show no progress bar.")
    save_result: bool = option(False, "Also write the results as JSON. Each flag below implies it.")
    result_filename: str | None = option(
        None, "The file. Default: made of the label, the load, the model and the time.", aliases=("--output-json",)
    )
    result_dir: str | None = option(None, "Its folder. Default: the working directory.")
    append_result: bool = option(False, "Add a line to the file, and keep what it holds.")
    save_detailed: bool = option(False, "Also save each request's lengths, times, text and error.")
    label: str | None = option(None, "A name for the run. Default: the back end.")
    metadata: list[str] | None = option(None, "Further entries, each as KEY=VALUE.")

    def __post_init__(self) -> None:
        check_fields(self)
        self.metrics()
        self.percentiles()
        self.notes()

    def metrics(self) -> list[str]:
        names = [name.strip() for name in self.percentile_metrics.split(",")]
        if not set(names) <= METRICS.keys():
            raise UsageError(
                f"--percentile-metrics takes some of {','.join(METRICS)}, not {self.percentile_metrics!r}."
            )
        return names

    def percentiles(self) -> list[float]:
        try:
            ranks = [float(rank) for rank in self.metric_percentiles.split(",")]
        except ValueError:
            ranks = [math.nan]
        if not all(0 <= rank <= 100 for rank in ranks):
            raise UsageError(f"--metric-percentiles takes numbers from 0 to 100, not {self.metric_percentiles!r}.")
        return ranks

    def notes(self) -> dict[str, str]:
        return _pairs("--metadata", self.metadata)

    def path(self, default_name: str) -> Path | None:
        switches = (self.save_result, self.append_result, self.save_detailed)
        if not (any(switches) or given(self, ("result_filename", "result_dir", "label", "metadata"))):
            return None
        # A server chooses the model's name, which must not choose the folder.
        name = self.result_filename or re.sub(r"[^\w.-]", "_", default_name)
        return Path(self.result_dir or "") / os.path.expanduser(name)


def _pairs(flag: str, items: list[str] | None) -> dict[str, str]:
    parts = [item.partition("=") for item in items or ()]
    if not all(name.strip() and sign for name, sign, _ in parts):
        raise UsageError(f"Each word after {flag} must look like NAME=VALUE.")
    return {name.strip(): value.strip() for name, _, value in parts}
