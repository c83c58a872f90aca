"""Ray looks for clouds and resolvers as it starts, so every process of it runs in a host that has no route out."""

import ipaddress
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import psutil
import pytest
import requests

from octavo import LLM, SamplingParams
from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError
from octavo.executor.distributed.launch import launch
from tests.support.hosts import joined_hosts
from tests.support.server import PATIENCE_SECONDS, running_server
from tests.support.waiting import wait_until

# Ray's own health check needs longer than this to give up on a node.
NOTICE_SECONDS = 10
# Left to themselves, Ray's agents outlive their cluster by twice this.
EXIT_SECONDS = 30
PROMPT = "The quick brown fox jumps over"


@pytest.fixture
def hosts(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("RAY_", "VLLM_"))]:
        monkeypatch.delenv(name)
    # Not in pytest's folder: the path of a Unix socket has to be short.
    with tempfile.TemporaryDirectory(prefix="ray") as folder, joined_hosts() as pair:
        # With this file at home, Ray does not ask the clouds' metadata services where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        monkeypatch.setenv("HOME", folder)
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        yield pair


def start_node(host, *flags):
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--node-ip-address", host.address, *flags]
    sizes = ["--num-cpus", "1", "--num-gpus", "0", "--object-store-memory", "80000000"]
    with host.entered():
        subprocess.run([*command, *sizes, "--disable-usage-stats"], check=True, timeout=PATIENCE_SECONDS)


def ranks_on(host):
    return [process for process in host.processes() if process.name().startswith(("ray::Rank", "ray::Probed"))]


@pytest.mark.slow
def test_two_nodes_serve_one_model_until_one_is_killed(hosts, tiny_llama, monkeypatch):
    head, other = hosts
    [expected] = (
        LLM(tiny_llama)
        .generate(PROMPT, SamplingParams(temperature=0, max_tokens=16, logprobs=0, ignore_eos=True), use_tqdm=False)[0]
        .outputs
    )
    start_node(head, "--head", "--port", "6379", "--include-dashboard", "false")
    start_node(other, "--address", f"{head.address}:6379")

    # Only the server has this variable, and the ranks size the cache.
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "0.25")
    flags = ("--tensor-parallel-size", "2", "--distributed-executor-backend", "ray")
    with head.entered(), running_server(tiny_llama, *flags) as server:
        assert "0.25 GiB" in "".join(server.log)
        assert (len(ranks_on(head)), len(ranks_on(other))) == (1, 1)
        request = {"model": server.model, "prompt": PROMPT, "temperature": 0, "extra_body": {"ignore_eos": True}}
        [choice] = server.client.completions.create(**request, max_tokens=16, logprobs=0).choices
        assert choice.text == expected.text
        logprobs = [row[token].logprob for row, token in zip(expected.logprobs, expected.token_ids, strict=True)]
        assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-4)
        assert requests.get(f"{server.url}/health").status_code == 200

        stream = server.client.completions.create(**request, max_tokens=2000, stream=True, timeout=NOTICE_SECONDS)
        next(stream)
        other.kill()
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert requests.get(f"{server.url}/health").status_code == 503
        with pytest.raises(openai.InternalServerError, match="engine has stopped"):
            server.client.completions.create(**request)
        server.wait_for_log(rf"Rank 1 on \S+ \({other.address}\) died")
        wait_until(lambda: not ranks_on(head), EXIT_SECONDS)


@pytest.mark.slow
def test_a_local_cluster_keeps_to_loopback_and_ends_with_its_driver(hosts, monkeypatch):
    host, _ = hosts
    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
        monkeypatch.delenv(name)
    command = [sys.executable, "-m", "tests.support.ray_driver", host.address]
    root = Path(__file__).parents[3]
    with (
        host.entered(),
        subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver,
    ):
        try:
            assert "checked\n" in driver.stdout
            listening = {
                connection.laddr.ip.removeprefix("::ffff:")
                for process in host.processes()
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
            assert listening
            assert all(ipaddress.ip_address(address).is_loopback for address in listening), listening
            assert ranks_on(host)
            # That process alone reports on usage, and asks the clouds where it runs.
            assert not any(word.endswith("dashboard.py") for process in host.processes() for word in process.cmdline())
            [raylet] = [process for process in host.processes() if process.name() == "raylet"]
            assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
            # Ranks unpickle their calls, so the machine's other users must not be able to make any.
            assert Path.home().joinpath(".ray", "auth_token").stat().st_mode & 0o077 == 0
        finally:
            driver.kill()
    wait_until(lambda: not host.processes(), EXIT_SECONDS)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("192.0.2.2:6379", "No Ray cluster answers at 192.0.2.2:6379"),
        ("192.0.2.2", "must be HOST:PORT"),
        ("ray://192.0.2.2:10001", "Ray Client"),
    ],
)
def test_an_address_that_leads_to_no_cluster_is_refused(hosts, monkeypatch, address, message):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with hosts[0].entered(), pytest.raises(ConfigurationError, match=message):
        launch(EngineArgs("unused", distributed_executor_backend="ray"), 1, pytest.fail)


def test_without_ray_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "octavo.executor.distributed.ray_actors", raising=False)
    with pytest.raises(ConfigurationError, match="pip install ray"):
        launch(EngineArgs("unused", distributed_executor_backend="ray"), 1, pytest.fail)
