"""Tells whether processes have ended."""

import time

import psutil

# What "within seconds" allows on a busy machine.
PATIENCE_SECONDS = 20


def is_running(process):
    """An orphan stays a zombie in a container whose first process reaps nothing."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def survivors(processes):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (running := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return running
