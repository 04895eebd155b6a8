"""Randomness that is a function of its inputs, so that none of it needs saving."""

import hashlib
import random

_MASK = (1 << 64) - 1


def hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")


def seeded(*parts: object) -> random.Random:
    return random.Random(hashed(*parts))


def permute(position: int, size: int, key: int) -> int:
    """Where a keyed bijection of `range(size)` sends `position`. It takes constant memory."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:  # a Feistel network on the next power of four, repeated until it lands inside
        left, right = position >> half, position & low
        for turn in range(1, 7):
            mixed = (right + key + turn * 0x9E3779B97F4A7C15) & _MASK
            mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 & _MASK
            mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & _MASK
            left, right = right, left ^ (mixed >> 32 & low)
        position = left << half | right
        if position < size:
            return position
