"""What becomes of a real engine on `mp` when one of its processes fails."""

import ipaddress
import os
import sys
import time
from pathlib import Path

import httpx2
import openai
import psutil
import pytest
from safetensors.torch import load_file, save_file

from octavo import LLM
from octavo.config.machine import usable_cores
from octavo.errors import CheckpointError
from tests.support.processes import PATIENCE_SECONDS, survivors
from tests.support.server import running_server
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and affinity")


def ranks_of(process_id):
    """In their order. A rank's command ends with its number, its driver and its folder."""
    ranks = [child for child in psutil.Process(process_id).children() if "rank_main" in " ".join(child.cmdline())]
    return sorted(ranks, key=lambda rank: int(rank.cmdline()[-3]))


def serving(model, split):
    return running_server(model, "--device", "cpu", split, "2")


def endless_stream(server):
    stream = server.client.completions.create(
        model=server.model, prompt="Once", max_tokens=2000, n=8, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    return stream


def assert_is_reported(server, number, process):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (health := httpx2.get(f"{server.url}/health", trust_env=False)).status_code == 200:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert health.status_code == 503
    with pytest.raises(openai.InternalServerError, match="engine has stopped"):
        server.client.completions.create(model=server.model, prompt="Once", max_tokens=1)
    server.wait_for_log(rf"Rank {number} \(process {process.pid} on .*SIGKILL.*memory")


def assert_listen_on_loopback_only(processes):
    listening = [
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections("inet")
        if not connection.raddr
    ]
    # The server's own socket at least.
    assert listening
    assert [address for address in listening if not ipaddress.ip_address(address).is_loopback] == []


@pytest.mark.slow
def test_a_rank_killed_in_a_step_fails_the_running_request(tiny_llama):
    with serving(tiny_llama, "--tensor-parallel-size") as server:
        first, second = ranks = ranks_of(server.process.pid)
        with endless_stream(server) as stream:
            assert_listen_on_loopback_only([psutil.Process(server.process.pid), *ranks])
            if usable_cores() > 1:
                own = [{cpu for thread in rank.threads() for cpu in os.sched_getaffinity(thread.id)} for rank in ranks]
                assert not own[0] & own[1]
            second.kill()
            killed_at = time.monotonic()
            with pytest.raises(openai.APIError, match="engine has stopped"):
                list(stream)
            assert time.monotonic() - killed_at < PATIENCE_SECONDS
        assert_is_reported(server, 1, second)
        assert survivors([first]) == []


@pytest.mark.slow
def test_a_rank_killed_while_idle_fails_the_health_check_and_then_the_process(tiny_llama):
    with serving(tiny_llama, "--pipeline-parallel-size") as server:
        first, second = ranks = ranks_of(server.process.pid)
        server.client.completions.create(model=server.model, prompt="Once", max_tokens=2)
        assert_listen_on_loopback_only([psutil.Process(server.process.pid), *ranks])
        first.kill()
        assert_is_reported(server, 0, first)
        assert survivors([second]) == []
        assert server.process.wait(PATIENCE_SECONDS) == 1
        server.wait_for_log(None)
        assert "Traceback" not in "".join(server.log)
        assert "".join(server.log).rpartition("octavo error: ")[2].count("Rank 0 ") == 1


@pytest.mark.slow
def test_no_rank_outlives_a_killed_server(tiny_llama):
    with serving(tiny_llama, "--tensor-parallel-size") as server, endless_stream(server):
        ranks = ranks_of(server.process.pid)
        folder = Path(ranks[0].cmdline()[-1])
        assert len(ranks) == 2
        assert folder.is_dir()
        server.process.kill()
        assert survivors(ranks) == []
        assert not folder.exists()


@pytest.mark.slow
def test_a_load_error_in_one_rank_comes_back_and_leaves_nothing(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=2)
    tensors = load_file(f"{model}/model.safetensors")
    # Only the last stage reads it.
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "damaged")
    (tmp_path / "damaged").replace(f"{model}/model.safetensors")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = ranks_of(os.getpid())
    with pytest.raises(CheckpointError, match=r"model\.layers\.1\.mlp\.up_proj") as caught:
        LLM(model=model, device="cpu", pipeline_parallel_size=2)
    assert "Traceback" not in str(caught.value)
    assert set(ranks_of(os.getpid())) <= set(before)
    assert not list(tmp_path.glob("octavo-*"))
