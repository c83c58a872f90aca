"""The loads of docs/performance.md, for benchmarks that step an engine in their own process."""

from dataclasses import dataclass

CLIENTS = 16


@dataclass(frozen=True)
class Load:
    requests: int
    prompt: tuple[int, int]
    output: tuple[int, int]
    # Tokens before every prompt, which the engine has read already.
    shared: int = 0


LOADS = {
    "single": Load(1, (32, 32), (96, 96)),
    "deep": Load(1, (8, 8), (48, 48), shared=3064),
    "prefill": Load(1, (1024, 1024), (1, 1)),
    "long": Load(1, (7168, 7168), (1, 1)),
    "batch": Load(24, (32, 96), (32, 96)),
    "shared": Load(16, (16, 48), (24, 40), shared=512),
}
