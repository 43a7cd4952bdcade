"""Rows of a table: row-sparse values, reading and writing them, and merging repeated ids."""

from kfac_jax_port._rows.access import (
    by_segment,
    gathered_by,
    integers,
    representatives,
    take_rows,
    takes_whole_rows,
    widen,
    write_rows,
)
from kfac_jax_port._rows.fusion import fusing_exchanges
from kfac_jax_port._rows.merging import first_occurrence, scramble
from kfac_jax_port._rows.pack import Merged, Pack
from kfac_jax_port._rows.packing import merged, pack_dense, pack_sparse
from kfac_jax_port._rows.row_average import RowAverage, is_small, read_before
from kfac_jax_port._rows.row_sparse import (
    RowSparse,
    all_finite,
    as_merged,
    densified,
    entry_count,
    is_row_sparse,
    unchecked,
    with_entry_count,
    with_rows,
)
from kfac_jax_port._rows.weightings import Exponential
