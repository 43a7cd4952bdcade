"""From the parameters' uses to blocks, and from a batch to their statistics. It knows no rule."""

from kfac_jax_port._curvature.block import Block
from kfac_jax_port._curvature.moments import Activations, LayerMoments, Moments, OutputMoment, Outputs
