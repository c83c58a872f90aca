import errno
import os
import re
import shlex
import socket
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, hf_hub_download
from huggingface_hub.utils import _http

from octavo import LLM
from tests.support.hub import HANG


@pytest.fixture(autouse=True)
def no_pauses_between_attempts(monkeypatch):
    monkeypatch.setattr(_http, "time", SimpleNamespace(**{**vars(time), "sleep": lambda seconds: None}))


def test_a_busy_port_is_found_before_the_hub_is_asked(hub, refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal("a/llama", "--port", port)
    assert str(port) in message and "--port" in message
    assert hub.requests == []


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["./absent"], "does not exist. Give a model's folder"),
        (["/" + "x" * 300], "does not exist"),
        (["./absent.gguf"], "does not exist"),
        (["a/absent"], "no such model for you. Check the spelling"),
        (["a/absent:Q4_K_M"], "no such model for you"),
        (["a/llama", "--revision", "v9"], "no revision 'v9'. Name a branch"),
        (["a/llama", "--tokenizer", "a/absent"], "Cannot get a/absent"),
        (["a/llama", "--tokenizer", "a/b"], "a/b has no tokenizer's files"),
        (["a/llama", "--enable-lora", "--lora-modules", "x=a/absent"], "adapter 'x'.*no such model"),
        (["a/llama", "--speculative-config", '{"model": "a/absent"}'], "draft model.*no such model"),
        (["a/b"], "has no config.json"),
    ],
)
def test_a_missing_model(hub, refusal, arguments, pattern):
    assert re.search(pattern, refusal(*arguments))
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("where", ["/api/", "config.json", "safetensors"])
@pytest.mark.parametrize(
    ("failure", "pattern"),
    [
        ((401, "GatedRepo"), "gated, and you are not logged in. Ask for access at .*/a/llama, then run `hf auth"),
        ((403, "GatedRepo"), "gated, and your account has no access. Ask"),
        ((403,), "forbids it .* your token"),
        ((429,), r"too many requests .*\. Wait"),
        ((503,), "answered 503. Try again"),
    ],
)
def test_a_hub_that_refuses(hub, refusal, failure, pattern, where):
    hub.fail(*failure, on=where)
    assert re.search(f"^Cannot get a/llama: .*{pattern}", refusal("a/llama"))


def test_a_hub_that_hangs_or_is_down_or_is_no_hub(hub, refusal, monkeypatch):
    pattern = f"no usable answer came from {hub.address} .* Check the network"
    hub.fail(200)
    assert re.search(pattern, refusal("a/llama"))
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    hub.fail(HANG, on="safetensors")
    assert re.search(pattern, refusal("a/llama"))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.fail(HANG)
    assert "timed out" in refusal("a/b")
    hub.stop()
    # The cache has its small files, and the cause is not that it lacks the weights.
    assert re.search(pattern, refusal("a/llama"))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "is full. Free some space"),
        (RuntimeError("I/O error: No space left on device (os error 28)"), "is full. Free some space"),
        (OSError(errno.EROFS, os.strerror(errno.EROFS), "blobs"), "cannot be written"),
    ],
)
def test_a_full_or_read_only_disk(hub, refusal, monkeypatch, error, words):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(file_download, "http_get", fail)
    message = refusal("a/llama")
    assert words in message and str(hub.cache) in message and "--download-dir" in message


def test_a_cache_or_a_temporary_folder_that_cannot_be_made(hub, refusal, tmp_path, tiny_llama, monkeypatch):
    (tmp_path / "file").touch()
    assert "cannot be written" in refusal("a/llama", "--download-dir", tmp_path / "file" / "cache")
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", None)
        patch.setattr("tempfile._candidate_tempdir_list", lambda: [str(tmp_path / "file")])
        assert "set TMPDIR" in refusal(tiny_llama, "-tp", 2)


def test_a_damaged_file_in_the_cache_comes_with_the_command_that_mends_it(hub, refusal):
    LLM("a/llama").close()
    [weights] = hub.cache.rglob("model.safetensors")
    os.truncate(weights, weights.stat().st_size - 1)
    _, _, name, file, _, revision, _, cache, force = shlex.split(refusal("a/llama").partition("again: ")[2])
    hf_hub_download(name, file, revision=revision, cache_dir=cache, force_download=force == "--force-download")
    LLM("a/llama").close()
