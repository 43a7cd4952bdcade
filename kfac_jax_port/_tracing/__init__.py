"""From a loss's jaxpr to a graph, and from its parameters to their uses."""

from kfac_jax_port._tracing.program import Program, Step, Value, trace, upstream
from kfac_jax_port._tracing.uses import Entries, Layer, Linear, Lookup, Opaque, Taps, Use
from kfac_jax_port._tracing.views import Folding
