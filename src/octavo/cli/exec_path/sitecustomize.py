"""Makes `import vllm`, and vLLM's package metadata, give Octavo. `octavo exec` puts this folder on PYTHONPATH.

Every Python below the command runs this at start-up, even an old one that lacks Octavo. So it imports little, and
its annotations are strings.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from importlib.metadata import Distribution, DistributionFinder
    from types import CodeType, ModuleType
    from typing import Any

# Libraries choose their calls by it, so it is the version whose interface Octavo has.
_VLLM_VERSION = "0.36.0"


def _octavo_name(name: str) -> str:
    return "octavo" + name[len("vllm") :]


def _octavo_spec(name: str) -> "Any":
    from importlib.util import find_spec

    return find_spec(_octavo_name(name))


class _VllmImporter:
    """A finder of modules and of distributions, and the loader of those modules."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name.partition(".")[0] != "vllm":
            return None
        real = _octavo_spec(name)
        # Where Octavo itself is missing, the import must fail, and not go on to an installed vLLM.
        if real is None and name != "vllm":
            return None
        spec = ModuleSpec(name, self)  # type: ignore[arg-type]
        if real is not None:
            spec.origin, spec.submodule_search_locations = real.origin, real.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Does the slow part before Python's placeholder is in `sys.modules`, where another thread could take it."""
        if _octavo_spec(spec.name) is None:
            message = f"`octavo exec` gives Octavo for vllm, but {sys.executable} lacks Octavo. Install it there."
            raise ModuleNotFoundError(message, name=spec.name)
        importlib.import_module(_octavo_name(spec.name))

    def exec_module(self, module: "ModuleType") -> None:
        # An import returns what it finds here afterwards. Octavo's module keeps its own name and spec.
        sys.modules[module.__name__] = sys.modules[_octavo_name(module.__name__)]

    def get_code(self, name: str) -> "CodeType":
        """For `python -m`."""
        code: CodeType = _octavo_spec(name).loader.get_code(_octavo_name(name))
        return code

    def find_distributions(self, context: "DistributionFinder.Context") -> "Iterator[Distribution]":
        # An installer asks about one folder at a time, and must see only what is really there.
        if (context.name or "vllm").lower() != "vllm" or context.path is not sys.path:
            return
        from importlib import metadata

        try:
            octavo = metadata.distribution("octavo")
        except metadata.PackageNotFoundError:
            return
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {_VLLM_VERSION}+octavo\n"
            f"Summary: Octavo {octavo.version}, through `octavo exec`\n",
            "top_level.txt": "vllm\n",
        }

        class VllmDistribution(metadata.Distribution):
            def read_text(self, filename: str) -> "str | None":
                return files.get(filename)

            def locate_file(self, path: "Any") -> "Any":
                return octavo.locate_file(path)

        yield VllmDistribution()


def _run_hidden_sitecustomize() -> None:
    """Imports the one that Python would have found. If there is none, `site` ignores the error, as it always does."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    del sys.modules["sitecustomize"]
    try:
        importlib.import_module("sitecustomize")
    finally:
        # Some launchers make their children's PYTHONPATH from it.
        sys.path.insert(0, folder)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _VllmImporter())
    _run_hidden_sitecustomize()
