"""`octavo bench`. Only `latency` and `throughput` load the engine, and only when they run."""
