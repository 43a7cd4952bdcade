"""Writing to a NumPy array or a `jax.Ref` in place, in a way that can be undone."""

import jax
import numpy as np

from kfac_jax_port._placement import beside

_SMALL = 2**22  # bytes of old rows that are kept without looking for repeats


class Journal:
    """Reads and writes the rows of `array`, and keeps the old value of each row that it writes."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self._rows = array, np.asarray(array)  # a memory map's own indexing is slow
        self._entries: list[tuple[np.ndarray, np.ndarray]] = []  # ids, and their rows before a write
        self._bytes = 0
        self._archive: _Archive | None = None

    def read(self, ids: np.ndarray) -> np.ndarray:
        # `take` is the faster, but it first copies the whole of any other array.
        is_plain = self._rows.flags.c_contiguous and self._rows.flags.aligned
        return self._rows.take(ids, 0) if is_plain else self._rows[ids]

    def write(self, ids: np.ndarray, rows: np.ndarray, add: bool) -> None:
        """Sets the rows `ids`, or adds to them. Ids that are added to must be distinct."""
        old = self.read(ids)
        # An archive starts with a byte for each row, so it waits until the call has copied as many.
        if self._archive is None and self._bytes > max(len(self._rows), _SMALL):
            self._archive = _Archive(self.array)
        entry = self._archive.of_new_rows(ids, old) if self._archive else (ids, old)
        if len(entry[0]):
            self._entries.append(entry)
            self._bytes += ids.nbytes + old.nbytes
        self._rows[ids] = old + rows if add else rows

    def undo(self) -> None:
        """Gives every row the bits that it had at the start."""
        while self._entries:
            ids, old = self._entries[-1]
            self._rows[ids] = old
            self._entries.pop()


class RefJournal:
    """A program writes to `draft` in place of the reference itself, which JAX would delete on a failure."""

    def __init__(self, ref: jax.Ref) -> None:
        self._ref, self._old = ref, ref[...]
        self.draft = jax.new_ref(self._old)

    def commit(self) -> None:
        self._ref[...] = self.draft[...]

    def undo(self) -> None:
        self._ref[...] = self._old


class _Archive:
    """Room for one old value of each row, so that a call of any length needs one more copy at most."""

    def __init__(self, array: np.ndarray) -> None:
        self._is_kept = np.zeros(len(array), bool)
        self._free = np.asarray(beside(array, array.shape, array.dtype))

    def of_new_rows(self, ids: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids that have not come before, and a copy of their rows that lies beside the array."""
        places = np.flatnonzero(~self._is_kept[ids])
        ids, first = np.unique(ids[places], return_index=True)
        copy, self._free = self._free[: len(ids)], self._free[len(ids) :]
        copy[...], self._is_kept[ids] = rows[places[first]], True
        return ids, copy
