"""Many clients, good and bad, against one small server. Exits non-zero if the server is any the worse for it.

python -m benchmarks.soak [--requests 10000] [--clients 200] [--seed 0]      (Linux only)
"""
