"""The classes that pickles of older formats name. They are bare tuples, which `migrate` reads."""

import collections
import sys
import types

_RETIRED = {
    "_optimizer.state.KFACState": "format parameters blocks starts steps skipped refused refreshes "
    "magnitudes statistics inverses counts growth momentum",
    "_optimizer.state.State": "kfac_format_2__open_others_with_kj_migrate starts steps skipped_steps "
    "refused_inversions unscheduled_refreshes step_sizes histories stacks velocity sweeps",
    "_rules.elementwise.ElementwiseState": "statistics inverses",
    "_rules.history.History": "refreshes age noise typical_norm refresh_norm",
    "_rules.kronecker.KroneckerState": "statistics inverses",
    "_rules.table.TableState": "statistics inverses counts unit",
}


def register() -> None:
    """Puts each where `pickle` looks for it. The modules that still exist must have been imported."""
    for path, fields in _RETIRED.items():
        module, _, name = f"kfac_jax_port.{path}".rpartition(".")
        retired = collections.namedtuple(name, fields, module=module)  # type: ignore[misc]
        setattr(sys.modules.setdefault(module, types.ModuleType(module)), name, retired)
