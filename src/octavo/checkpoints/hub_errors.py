"""Says why the Hugging Face Hub, or its cache on this machine, has failed."""

from __future__ import annotations

from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, errors

from octavo.checkpoints.damage import HubError
from octavo.config.shortages import causes, is_disk_full

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_ELSEWHERE = "give another folder with --download-dir or HF_HOME"


def explain(error: BaseException, name: str, revision: str | None, cache: Path) -> HubError:
    cause, remedy = _cause_and_remedy(list(causes(error)), name, revision, cache)
    return HubError(f"Cannot get {name}: {cause}. {remedy}.", cause)


def _cause_and_remedy(chain: list[BaseException], name: str, revision: str | None, cache: Path) -> tuple[str, str]:
    def has(kind: type[BaseException]) -> bool:
        return any(isinstance(error, kind) for error in chain)

    statuses = (getattr(getattr(error, "response", None), "status_code", None) for error in chain)
    status, page = next(filter(None, statuses), None), f"{constants.ENDPOINT}/{name}"
    if has(errors.OfflineModeIsEnabled):
        return "it is not all in the cache, and offline mode is on", "Unset HF_HUB_OFFLINE, or give a local folder"
    if has(errors.GatedRepoError):
        if status == HTTPStatus.FORBIDDEN:
            return "it is gated, and your account has no access", f"Ask for access at {page}"
        return "it is gated, and you are not logged in", f"Ask for access at {page}, then {_LOG_IN}"
    if has(errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}", f"Name a branch, a tag or a commit of {page}"
    if status == HTTPStatus.FORBIDDEN:
        return "the Hub forbids it (403)", f"Check that your token may read it, and {_LOG_IN}"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND):
        return (
            "there is no such folder, and the Hub has no such model for you",
            f"Check the spelling; for a private model or an expired token, {_LOG_IN}",
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            "the Hub has had too many requests from here (429)",
            f"Wait some minutes, or {_LOG_IN} to raise the limit",
        )
    if status is not None:
        return f"the Hub at {constants.ENDPOINT} answered {status}", "Try again later, or give a local folder"
    if any(map(is_disk_full, chain)):
        return f"the disk that holds {cache} is full", f"Free some space, or {_ELSEWHERE}"
    last = chain[-1]
    text = next(iter(str(last).splitlines()), type(last).__name__).rstrip(".")[:200]
    # Errors of sockets name no file. Those of the Xet library are text alone.
    if any(getattr(error, "filename", None) for error in chain) or "Read-only file" in text or "denied (os" in text:
        return f"the cache {cache} cannot be written ({text})", f"Make it writable, or {_ELSEWHERE}"
    return (
        f"no usable answer came from {constants.ENDPOINT} ({text})",
        "Check the network, any proxy and HF_ENDPOINT, or give a local folder",
    )
