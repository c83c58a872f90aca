import time
from email.utils import formatdate

import pytest
from huggingface_hub import get_session

from octavo.checkpoints.discovery import find_model
from octavo.checkpoints.repository import open_repository, read_from
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError

FILES = ["config.json", "model.safetensors"]


def download():
    return read_from(open_repository("a/llama", EngineArgs("a/llama"), None), lambda source: source.fetch(FILES))


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(("where", "method"), [("/api/", "GET"), ("config", "HEAD"), ("safetensors", "GET")])
def test_a_busy_hub_is_asked_again_when_it_says(hub, hub_waits, status, where, method, caplog):
    hub.fail(status, on=where, method=method, times=2, headers={"Retry-After": 7})
    assert (download() / "model.safetensors").is_file()
    assert hub_waits == [7, 7] and f"busy (status {status})" in caplog.text


def test_a_part_of_a_file_is_asked_for_again(hub, hub_waits):
    hub.fail(429, on="config", times=1, headers={"Retry-After": 3})
    with open_repository("a/llama", EngineArgs("a/llama"), None).open("config.json", 0, 1) as file:
        assert (file.read(), hub_waits) == (b"{", [3])


@pytest.mark.parametrize("where", ["/api/", "safetensors"])
@pytest.mark.parametrize(
    ("headers", "waits"),
    [
        ({}, [1, 2, 4, 8, 16]),
        ({"Retry-After": "soon"}, [1, 2, 4, 8, 16]),
        ({"Retry-After": 0}, [1] * 5),
        ({"Retry-After": 120}, [120, 120]),
        ({"Retry-After": 3600}, []),
        ({"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, []),
        ({"RateLimit": '"api";r=0;t=200'}, [200]),
    ],
)
def test_the_waits_are_bounded(hub, hub_waits, where, headers, waits):
    hub.fail(429, on=where, headers=headers)
    with pytest.raises(CheckpointError, match="too many requests"):
        download()
    assert hub_waits == waits


def test_retry_after_as_a_date(hub, hub_waits):
    hub.fail(503, times=1, headers={"Retry-After": formatdate(time.time() + 250, usegmt=True)})
    download()
    assert hub_waits == [pytest.approx(200, abs=50)]


@pytest.mark.parametrize("where", ["/api/", "config"])
def test_a_cached_model_does_not_wait(hub, hub_waits, where):
    find_model(EngineArgs("a/llama"))
    cached = download()
    hub.commit = "d" * 40
    hub.fail(429, on=where, headers={"Retry-After": 7})
    assert (find_model(EngineArgs("a/llama")).source.folder, hub_waits) == (cached, [])


def test_a_cache_that_lacks_a_file_waits(hub, hub_waits):
    (download() / "model.safetensors").unlink()
    hub.fail(429, on="/api/", times=1, headers={"Retry-After": 7})
    assert (download() / "model.safetensors").is_file() and hub_waits == [7]


def test_a_program_s_own_requests_are_left_alone(hub):
    download()
    hub.fail(429)
    assert get_session().get(hub.address).status_code == 429
