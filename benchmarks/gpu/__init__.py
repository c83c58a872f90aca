"""`make gpu-check`: tests and measures Octavo on this machine's GPU, with no network, and writes one report."""
