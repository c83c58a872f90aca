"""Random numbers keyed by seed and position, so that no other request, and no retry, can shift them."""

from __future__ import annotations

_MASK = 2**64 - 1


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1), from SplitMix64. The seed is mixed first, so that neighbouring seeds share nothing."""
    state = _mix(seed & _MASK) + (position + 1) * 0x9E3779B97F4A7C15
    return (_mix(state & _MASK) >> 11) / 2**53


def _mix(bits: int) -> int:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31
