"""Grouped GEMMs and the expert layer for JAX. This module does not need PyTorch."""

from ._moe import moe
from ._ragged_dot import ragged_dot

__all__ = ["moe", "ragged_dot"]
