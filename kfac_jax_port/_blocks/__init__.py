"""Blocks of the Fisher matrix: from the inputs and gradients of layers to factors."""

from kfac_jax_port._blocks.block import Block
from kfac_jax_port._blocks.moments import Activations, LayerMoments, Moments, OutputMoment, Outputs
