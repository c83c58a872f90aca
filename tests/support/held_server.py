"""`octavo`, with places at which a test can hold it. The first argument is a folder.

While the folder has a file `steps`, `loading` or `preparing`, that work waits, and leaves NAME.reached. A file
`open-files` holds the soft and the hard limit on open files.
"""

import hashlib
import sys
from pathlib import Path

from octavo.cli import serve
from octavo.cli.main import run_as_program


def hold(owner, method, flag):
    original = getattr(owner, method)

    def held(*arguments, **keywords):
        while flag.exists():
            flag.with_suffix(".reached").touch()
            # Native code that no signal interrupts: for a moment, or for an hour if the file says so.
            hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1 if _says_for_ever(flag) else 10_000)
        return original(*arguments, **keywords)

    setattr(owner, method, held)


def _says_for_ever(flag):
    try:
        return flag.read_text() == "for ever"
    except FileNotFoundError:
        return False


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if (folder / "open-files").exists():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, tuple(map(int, (folder / "open-files").read_text().split())))
    if (folder / "loading").exists():
        hold(serve, "running_models", folder / "loading")
    else:
        from octavo.engine.input_processor import InputProcessor
        from octavo.engine.sync_engine import SyncEngine

        hold(SyncEngine, "advance", folder / "steps")
        hold(InputProcessor, "from_prompt", folder / "preparing")
    run_as_program(sys.argv[2:])
