"""Runs many clients, good and bad, against one small server. Exits non-zero on a wrong answer or a leak.

python -m benchmarks.soak [--requests 10000] [--clients 200] [--seed 0]      (Linux only)
"""
