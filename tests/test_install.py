"""Installs from a copy of the sources, as pip does for a user."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from octavo import LLM, SamplingParams
from octavo.errors import CheckpointError
from octavo.server.http.address import reserve
from octavo.server.listen_options import ListenOptions

ROOT = Path(__file__).parents[1]
BUILD_VARIABLES = ("CXX", "CMAKE_ARGS", "CMAKE_TOOLCHAIN_FILE", "OCTAVO_BUILD_KERNELS")
GENERATE = """
import sys
from octavo import LLM, SamplingParams
[result] = LLM(sys.argv[1]).generate("Once", SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
print(list(result.outputs[0].token_ids))
"""
SERVE_PAGE = """
from fastapi import FastAPI
from fastapi.testclient import TestClient
from octavo.server.web import routes
routes.add_routes(app := FastAPI())
print(routes.__file__)
for path in filter(None, routes.PAGE_PATHS):
    print(len(TestClient(app).get(path).raise_for_status().content))
"""


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in BUILD_VARIABLES} | variables
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, encoding="utf-8", cwd=ROOT
    )


def pip_install(source, target, **variables):
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")
    return python("-m", "pip", "install", *options, "--target", target, source, **variables)


@pytest.fixture
def source(tmp_path):
    """Only what Docker is given, so these tests also show that it is enough."""
    folder = tmp_path / "source"
    folder.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text("utf-8"), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def backend(monkeypatch, tmp_path):
    """The build back end, on a machine whose path holds only `tmp_path`."""
    for name in BUILD_VARIABLES:
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("PATH", str(tmp_path))
    spec = importlib.util.spec_from_file_location("octavo_build", ROOT / "build_support/octavo_build.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def add_program(path, script=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n", "utf-8")
    path.chmod(0o755)


@pytest.mark.slow
def test_without_a_compiler_it_installs_and_runs_on_reference(source, tmp_path, tiny_llama):
    target = tmp_path / "target"
    installed = pip_install(source, target, PATH=str(tmp_path))
    assert installed.returncode == 0, installed.stderr
    assert "py3-none-any" in next(target.glob("*.dist-info/WHEEL")).read_text("utf-8")

    # Without `site`, the editable install is out of sight.
    path = os.pathsep.join([str(target), sysconfig.get_path("purelib")])
    ran = python("-S", "-c", GENERATE, tiny_llama, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    assert ran.returncode == 0, ran.stderr
    assert "reference" in ran.stderr and "C++ compiler" in ran.stderr
    [expected] = LLM(tiny_llama, backend="reference").generate("Once", SamplingParams(temperature=0, max_tokens=8))
    assert json.loads(ran.stdout) == list(expected.outputs[0].token_ids)

    served = python("-S", "-c", SERVE_PAGE, PYTHONPATH=path)
    assert served.returncode == 0, served.stderr
    package, *sizes = served.stdout.splitlines()
    assert Path(package).is_relative_to(target)
    assert len(sizes) == len(list((ROOT / "src/octavo/server/web/static").iterdir())) and "0" not in sizes


@pytest.mark.slow
def test_a_compiler_error_fails_the_install(source, tmp_path):
    for path in (source / "csrc").rglob("*.cpp"):
        path.write_text('#include "no_such_header.h"\n', "utf-8")
    installed = pip_install(
        source, tmp_path / "target", CMAKE_BUILD_PARALLEL_LEVEL="1", SKBUILD_BUILD_TARGETS="octavo_core"
    )
    assert installed.returncode != 0
    assert "no_such_header.h" in installed.stderr
    assert "OCTAVO_BUILD_KERNELS=off" in installed.stderr


def test_without_a_compiler_the_build_needs_no_cmake(backend, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert backend.get_requires_for_build_wheel() == []
    assert backend.get_requires_for_build_editable({"logging.level": "ERROR"}) == []
    monkeypatch.setenv("CXX", "c++")
    assert any(name.startswith("cmake") for name in backend.get_requires_for_build_wheel(config_settings=None))


@pytest.mark.parametrize(("mode", "message"), [("on", "no C.. compiler"), ("maybe", "auto, on or off")])
def test_kernels_that_are_demanded_are_never_left_out(backend, monkeypatch, mode, message):
    monkeypatch.setenv("OCTAVO_BUILD_KERNELS", mode)
    with pytest.raises(SystemExit, match=message):
        backend.builds_kernels()


def test_any_compiler_on_the_path_is_used_unless_kernels_are_off(backend, monkeypatch, tmp_path):
    add_program(tmp_path / "clang++")
    assert backend.builds_kernels()
    assert os.environ["CXX"] == str(tmp_path / "clang++")
    monkeypatch.setenv("OCTAVO_BUILD_KERNELS", "off")
    assert not backend.builds_kernels()


@pytest.mark.parametrize("has_tools", [False, True])
def test_the_stubs_of_a_mac_are_no_compiler(backend, monkeypatch, tmp_path, has_tools):
    add_program(tmp_path / "xcode-select", "echo /Library/Developer/CommandLineTools" if has_tools else "exit 2")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    assert backend.builds_kernels() == has_tools


@pytest.mark.parametrize(("vswhere", "expected"), [(None, False), ("", False), ("echo C:/BuildTools", True)])
def test_visual_studio_is_found_off_the_path(backend, monkeypatch, tmp_path, vswhere, expected):
    if vswhere is not None:
        add_program(tmp_path / "Microsoft Visual Studio/Installer/vswhere.exe", vswhere)
    monkeypatch.setenv("PROGRAMFILES(X86)", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert backend.builds_kernels() == expected


def test_no_requirement_ties_the_user_to_one_torch():
    needed = {
        requirement.name: requirement
        for requirement in map(Requirement, requires("octavo"))
        if "extra" not in str(requirement.marker)
    }
    assert str(needed["torch"].specifier) == ">=2.5"
    assert not needed.keys() & {"torchvision", "torchaudio", "xformers", "triton", "flashinfer-python"}
    build_requirements = re.search(r"^requires = (.*)", (ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE)
    assert "torch" not in build_requirements[1]


def test_a_torch_that_transformers_refuses_is_explained(monkeypatch, tiny_llama):
    monkeypatch.setattr("transformers.is_torch_available", lambda: False)
    with pytest.raises(CheckpointError, match="Upgrade PyTorch"):
        LLM(tiny_llama, model_impl="transformers")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="cibuildwheel needs Python 3.11")
@pytest.mark.parametrize(
    ("system", "tag"), [("linux", "manylinux"), ("macos", "macosx_arm64"), ("windows", "win_amd64")]
)
def test_cibuildwheel_takes_the_settings(system, tag):
    listed = python("-m", "cibuildwheel", "--platform", system, "--print-build-identifiers")
    assert listed.returncode == 0, listed.stderr
    assert f"cp310-{tag}" in listed.stdout
    assert all(tag in identifier for identifier in listed.stdout.split())


def test_the_image_listens_on_all_its_addresses(monkeypatch):
    last_stage = (ROOT / "Dockerfile").read_text("utf-8").rpartition("\nFROM ")[2]
    for name, value in re.findall(r"^ENV (\w+)=(.*)", last_stage, re.MULTILINE):
        monkeypatch.setenv(name, value)
    options = ListenOptions()
    assert f"EXPOSE {options.port}\n" in last_stage
    with reserve(options.host, 0) as reserved:
        assert reserved.getsockname()[0] == "0.0.0.0"
