"""Following parameters to their uses. The only package that knows of jaxprs."""

from kfac_jax_port._tracing.program import Program, Step, Value, trace, upstream
from kfac_jax_port._tracing.uses import Entries, Layer, Linear, Lookup, Opaque, Taps, Use
from kfac_jax_port._tracing.views import Folding
