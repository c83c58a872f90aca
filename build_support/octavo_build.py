"""The build back end: scikit-build-core, which leaves the kernels out where there is no C++ compiler.

That is decided before the build, and never after a failure, so a compiler's errors always reach the user.
"""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from scikit_build_core import build

_Result = TypeVar("_Result")
_VARIABLE = "OCTAVO_BUILD_KERNELS"
# Whoever sets one of these has chosen a compiler, and wants to hear if it does not work.
_TOOLCHAIN_VARIABLES = ("CXX", "CMAKE_TOOLCHAIN_FILE")


def builds_kernels() -> bool:
    mode = os.environ.get(_VARIABLE, "").strip().lower() or "auto"
    if mode not in ("auto", "on", "off"):
        raise SystemExit(f"{_VARIABLE} is {mode!r}, but must be auto, on or off.")
    if mode == "off":
        return False
    if any(os.environ.get(name) for name in _TOOLCHAIN_VARIABLES) or "CXX_COMPILER" in os.environ.get("CMAKE_ARGS", ""):
        return True
    if sys.platform == "win32":
        if _has_visual_cpp():
            return True
    elif compiler := _unix_compiler():
        # scikit-build-core would insist on the one that built Python, which may not be here.
        os.environ["CXX"] = compiler
        return True
    if mode == "on":
        raise SystemExit(f"{_VARIABLE} is on, but there is no C++ compiler. Install one, or name it in CXX.")
    print("No C++ compiler was found, so Octavo will run on its slow reference back end on a CPU.", file=sys.stderr)
    return False


def _unix_compiler() -> str | None:
    pythons_own = (sysconfig.get_config_var("CXX") or "").split()[:1]
    for name in (*(name for name in pythons_own if name.endswith("++")), "c++", "g++", "clang++"):
        if (path := shutil.which(name)) is None:
            continue
        # Every Mac has these files. Without the developer tools, they only offer to install them.
        if sys.platform == "darwin" and path.startswith("/usr/bin/") and not _output_of("xcode-select", "-p"):
            continue
        return path
    return None


def _has_visual_cpp() -> bool:
    """Its compiler is on the path only in a developer's prompt. CMake finds it as vswhere does."""
    if shutil.which("cl"):
        return True
    programs = os.environ.get("PROGRAMFILES(X86)") or os.environ.get("PROGRAMFILES", "")
    vswhere = Path(programs, "Microsoft Visual Studio", "Installer", "vswhere.exe")
    component = "Microsoft.VisualStudio.Component.VC.Tools." + ("ARM64" if platform.machine() == "ARM64" else "x86.x64")
    return bool(_output_of(str(vswhere), "-products", "*", "-requires", component, "-property", "installationPath"))


def _output_of(*command: str) -> bytes:
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return b""


def _deciding(hook: Callable[..., _Result], position: int) -> Callable[..., _Result]:
    """`hook`, whose `config_settings` stand at `position`, with CMake turned off if no kernels are built."""

    @wraps(hook)
    def decided(*arguments: Any, **named: Any) -> _Result:
        named |= zip(("config_settings", "metadata_directory"), arguments[position:], strict=False)
        if not builds_kernels():
            named["config_settings"] = {**(named.get("config_settings") or {}), "wheel.cmake": "false"}
        return hook(*arguments[:position], **named)

    return decided


get_requires_for_build_sdist = build.get_requires_for_build_sdist
build_sdist = build.build_sdist
get_requires_for_build_wheel = _deciding(build.get_requires_for_build_wheel, 0)
get_requires_for_build_editable = _deciding(build.get_requires_for_build_editable, 0)
prepare_metadata_for_build_wheel = _deciding(build.prepare_metadata_for_build_wheel, 1)
prepare_metadata_for_build_editable = _deciding(build.prepare_metadata_for_build_editable, 1)
build_wheel = _deciding(build.build_wheel, 1)
build_editable = _deciding(build.build_editable, 1)
