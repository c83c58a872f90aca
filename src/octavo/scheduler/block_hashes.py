"""The hashes under which the prefix cache finds full blocks."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Sequence


def root_hash(salt: bytes = b"", adapter_digest: bytes = b"") -> bytes:
    """The parent of a sequence's first block. Sequences with different salts or adapters share no block."""
    # The salt is the client's, so it must not be able to pass for a digest.
    return hashlib.sha256(hashlib.sha256(salt).digest() + adapter_digest).digest()


def hash_block(parent: bytes, token_ids: Sequence[int], extra_key: bytes = b"") -> bytes:
    """Name a full block by its tokens, all before them, and whatever else its keys and values depend on."""
    # The first two parts have fixed lengths, so no two inputs run together into the same bytes.
    return hashlib.sha256(parent + array("i", token_ids).tobytes() + extra_key).digest()
