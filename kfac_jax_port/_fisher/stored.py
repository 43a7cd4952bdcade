"""Operators that were stored without means and without a checksum, as commit 2769daa stored them.

Zeros stand for both: a sum of squares about a mean of zero is the plain one, and a blank decomposition is
made again.
"""

from typing import Any

import numpy as np

Flat = dict[tuple[str, ...], Any]
NEWER_FIELDS, _MARK = ("_means", "_spectra"), ("_spectra", "checksum")


def with_newer_arrays(stored: Flat, like: Flat) -> Flat:
    """`stored`, with what its older operators lack of those in `like`. Both are leaves by path."""
    for root in [path[:-2] for path in like if path[-2:] == _MARK and path not in stored]:
        newer, depth = [(*root, field) for field in NEWER_FIELDS], len(root) + 1
        stored = {path: x for path, x in stored.items() if path[:depth] not in newer}
        stored |= {path: np.zeros(x.shape, x.dtype) for path, x in like.items() if path[:depth] in newer}
    return stored
