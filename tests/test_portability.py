"""Looks through the sources for what works only on POSIX, or only with GCC."""

import ast
import io
import re
import sys
from datetime import datetime
from pathlib import Path

import pytest

from octavo.cli import terminal
from octavo.text.templates import runner as template_runner

ROOT = Path(__file__).parents[1]
# Each is allowed only where the code has asked which platform it is on.
POSIX_NAMES = re.compile(
    r"""
    (fcntl|grp|posix|pty|pwd|readline|resource|syslog|termios|tty|curses|uvloop)(\..*)?
    | os\.(fork\w*|register_at_fork|killpg|wait|wait[34]|waitid|sched_\w+|[gs]et(e?[ug]id|pgid|pgrp|sid|priority)
        |getloadavg|nice|uname|sysconf|statvfs|mkfifo|pipe2|p(read|write)v?|sendfile|f?chown|fchmod|fdatasync|posix_\w+
        |memfd_create|openpty|O_(NONBLOCK|NOFOLLOW|CLOEXEC|DIRECTORY|DIRECT)|WNOHANG)
    | signal\.(SIG(?!INT$|TERM$|ABRT$|_)\w+|alarm|pause|[gs]etitimer|pthread_\w+|sig(?!nal$)\w+)
    | socket\.(AF_UNIX|SO_REUSEPORT|MSG_DONTWAIT|MSG_NOSIGNAL)
    | select\.(e?poll|kqueue) | mmap\.(MAP_|PROT_|MADV_)\w+ | time\.(tzset|clock_gettime\w*) | ctypes\.CDLL
    | asyncio\.(open_unix_connection|start_unix_server)
    | .*\.((add|remove)_(signal_handler|reader|writer)|create_unix_\w+|sendmsg|recvmsg|madvise)
    """,
    re.VERBOSE,
)
# The first forks by default on Linux. Windows cannot open the second by name while it is open.
NEVER = re.compile(r"(torch\.)?multiprocessing(\..*)?|.*\.ProcessPoolExecutor|tempfile\.NamedTemporaryFile")
PLATFORM_TEST = re.compile(r"sys\.platform|os\.name|hasattr\(")


def python_faults(source):
    tree = ast.parse(source)
    origins = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            origins |= {alias.asname: alias.name for alias in node.names if alias.asname}
            origins |= {(top := alias.name.partition(".")[0]): top for alias in node.names if not alias.asname}
        elif isinstance(node, ast.ImportFrom):
            origins |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}

    def full_name(node):
        if isinstance(node, ast.Attribute):
            return f"{full_name(node.value)}.{node.attr}"
        return origins.get(node.id, f"local.{node.id}") if isinstance(node, ast.Name) else "value"

    def visit(node, is_guarded):
        names = [full_name(node)] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{node.module}.{a.name}" if isinstance(node, ast.ImportFrom) else a.name for a in node.names]
        for name in names:
            if NEVER.fullmatch(name) or (POSIX_NAMES.fullmatch(name) and not is_guarded):
                yield f"{node.lineno}: {name}"
        if isinstance(node, ast.Call) and (fault := call_fault(full_name(node.func), node)):
            yield f"{node.lineno}: {fault}"
        is_guarded |= asks_for_platform(node)
        for child in ast.iter_child_nodes(node):
            yield from visit(child, is_guarded)
            # What follows an early exit is guarded too.
            is_guarded |= (
                isinstance(child, ast.If)
                and asks_for_platform(child)
                and isinstance(child.body[-1], ast.Raise | ast.Return)
            )

    return list(visit(tree, False))


def asks_for_platform(node):
    return isinstance(node, ast.If | ast.IfExp) and bool(PLATFORM_TEST.search(ast.unparse(node.test)))


def call_fault(name, call):
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if posix_only := keywords.keys() & {"preexec_fn", "pass_fds", "start_new_session", "dir_fd", "reuse_port"}:
        return f"{name} with {posix_only}"
    if name.startswith("octavo.") or "encoding" in keywords:
        return None
    count = len(call.args)
    is_text = False
    if name in ("local.open", "io.open", "os.fdopen"):
        is_text = not is_binary(keywords.get("mode") or (call.args[1] if count > 1 else None))
    elif name.endswith(".open") and (count == 0 or (count == 1 and isinstance(call.args[0], ast.Constant))):
        is_text = not is_binary(keywords.get("mode") or (call.args[0] if count else None))
    elif name.endswith((".read_text", ".write_text", ".TextIOWrapper")):
        is_text = count < (1 if name.endswith(".read_text") else 2)
    elif name.startswith("subprocess."):
        is_text = bool(keywords.keys() & {"text", "universal_newlines", "errors"})
    return f"{name} with no encoding" if is_text else None


def is_binary(mode):
    return isinstance(mode, ast.Constant) and "b" in mode.value


# `long` has 32 bits on Windows, and the rest are missing from MSVC or from Apple's library.
NOT_STANDARD = re.compile(
    r"""
    \b(__attribute__|__builtin_\w+|__asm__|asm|_Pragma|__restrict__|__int128|_Float16|__fp16|typeof|alloca
      |long|ssize_t|uint|M_[A-Z_2]+|MADV_\w+|MAP_\w+|posix_memalign|aligned_alloc|pthread_\w+|sched_\w+|sincosf?|exp10f?
      |jthread|__declspec|__forceinline)\b
    | <(sys/\w+|bits/[\w+]+|unistd|pthread|sched|malloc|alloca|cpuid|x86intrin|intrin|windows|omp)\.h>
    | \#\s*pragma\ (GCC|omp) | \(\{\s*(const|auto|int)\b | \{\s*\.[a-z_]+\s*=
    """,
    re.VERBOSE,
)
COMPILER_TEST = re.compile(r"_MSC_VER|_WIN32|__GNUC__|__clang__|__aarch64__|__linux__|__APPLE__")


def native_faults(source):
    faults, guards = [], []
    for number, line in enumerate(source.splitlines(), 1):
        code = re.sub(r'"[^"]*"|//.*', "", line).strip()
        if code.startswith("#if"):
            guards.append(bool(COMPILER_TEST.search(code)))
        elif code.startswith("#elif"):
            guards[-1] |= bool(COMPILER_TEST.search(code))
        elif code.startswith("#endif"):
            guards.pop()
        elif not line.isascii():
            faults.append(f"{number}: MSVC reads sources in the local code page")
        elif not any(guards) and (found := NOT_STANDARD.search(code)):
            faults.append(f"{number}: {found[0]}")
    return faults


def faults_in(find, *patterns):
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert len(paths) > 10
    return [f"{path.relative_to(ROOT)}:{fault}" for path in paths for fault in find(path.read_text("utf-8"))]


@pytest.mark.slow
def test_the_python_assumes_no_posix():
    assert faults_in(python_faults, "src/**/*.py", "examples/*.py", "build_support/*.py") == []


def test_the_kernels_assume_no_compiler():
    assert faults_in(native_faults, "csrc/**/*.h", "csrc/**/*.cpp") == []


@pytest.mark.parametrize(
    "source",
    [
        "import fcntl",
        "from resource import getrusage",
        "import os; os.fork()",
        "import os as system; system.sched_getaffinity(0)",
        "from signal import SIGKILL",
        "import socket; socket.socket(socket.AF_UNIX)",
        "import sys, socket\nif sys.platform == 'win32': pass\nsocket.AF_UNIX",
        "import multiprocessing",
        "from concurrent.futures import ProcessPoolExecutor",
        "import tempfile; tempfile.NamedTemporaryFile()",
        "loop.add_signal_handler(2, stop)",
        "open(name)",
        "open(name, 'w')",
        "path.open('a')",
        "path.read_text()",
        "path.write_text(text)",
        "import subprocess; subprocess.run(command, text=True)",
        "import subprocess; subprocess.Popen(command, preexec_fn=prepare)",
    ],
)
def test_each_kind_is_found_in_python(source):
    assert python_faults(source)


@pytest.mark.parametrize(
    "source",
    [
        "#include <unistd.h>",
        "#ifdef _MSC_VER\n#endif\nint a = __builtin_ctz(b);",
        "#ifdef OCTAVO_HAS_AVX2\n__attribute__((noinline)) void f();\n#endif",
        "long size;",
        "float angle = M_PI;",
        "Draw draw{.row = 1};",
    ],
)
def test_each_kind_is_found_in_native_code(source):
    assert native_faults(source)


def test_a_template_may_ask_for_unpadded_dates_on_windows(monkeypatch):
    class WindowsTime(datetime):
        @classmethod
        def now(cls):
            return cls(2025, 3, 7, 0, 5)

        def strftime(self, pattern):
            if "%-" in pattern.replace("%%", ""):
                raise ValueError("Invalid format string")
            return super().strftime(pattern)

    monkeypatch.setattr(template_runner, "datetime", WindowsTime)
    source = "{{ strftime_now('%B %-d, %Y, %-H:%M, %d %%-d') }}"
    assert template_runner.run_template(source, {}, seconds=8) == "March 7, 2025, 0:05, 07 %-d"


def test_pipes_carry_every_script_on_windows(monkeypatch):
    line = "你好, Привет\n".encode()
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(line), "cp1252"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\n"))
    monkeypatch.setattr(sys, "platform", "win32")
    terminal.converse(lambda text: print(text[::-1], flush=True), None)
    assert sys.stdout.buffer.getvalue().decode() == "тевирП ,好你\n"
