"""The classes that released pickles name. A state's are bare tuples, which `migrate` reads."""

import collections
import sys
import types

from kfac_jax_port._curvature import Block, Moments, OutputMoment
from kfac_jax_port._fisher.operator import Fisher
from kfac_jax_port._fisher.spectrum import Eigen

_RETIRED = {
    "_optimizer.state.KFACState": "format parameters blocks starts steps skipped refused refreshes "
    "magnitudes statistics inverses counts growth momentum",
    "_optimizer.state.State": "kfac_format_2__open_others_with_kj_migrate starts steps skipped_steps "
    "refused_inversions unscheduled_refreshes step_sizes histories stacks velocity sweeps",
    "_optimizer.state.KfacState": "kfac_format_3__open_others_with_kj_migrate starts places steps "
    "skipped_steps refused_inversions unscheduled_refreshes step_sizes history statistics inverses stacks "
    "velocity sweeps",
    "_optimizer.decay.Sweep": "applied cursor this_lap last_lap",
    "_rows.average.AverageState": "clock lag_sums lag_units lag_streaks",
    "_rows.lag.Clock": "steps unit total",
    "_rules.damping.Damped": "input output input_mean output_mean shift",
    "_rules.elementwise.ElementwiseState": "statistics inverses",
    "_rules.history.History": "refreshes age noise typical_norm refresh_norm",
    "_rules.kronecker.KroneckerState": "statistics inverses",
    "_rules.squared.SquaredState": "squares",
    "_rules.table.TableState": "statistics inverses counts unit",
    "_rules.tied.TiedState": "statistics inverses",
    "_rules.vector.VectorState": "statistics inverses",
}
_MOVED = {
    "_blocks.block.Block": Block,
    "_blocks.moments.Moments": Moments,
    "_blocks.moments.OutputMoment": OutputMoment,
    "_curvature.operator.Fisher": Fisher,
    "_curvature.spectrum.Eigen": Eigen,
}


def register() -> None:
    """Puts each where `pickle` looks for it. The modules that still exist must have been imported."""
    sys.modules.setdefault("kfac_jax_port._blocks", types.ModuleType("kfac_jax_port._blocks"))
    for path in _RETIRED | _MOVED:
        module, _, name = f"kfac_jax_port.{path}".rpartition(".")
        own = _MOVED.get(path) or collections.namedtuple(name, _RETIRED[path], module=module)  # type: ignore[misc]
        setattr(sys.modules.setdefault(module, types.ModuleType(module)), name, own)
