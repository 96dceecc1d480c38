"""Lipschitz constants of any JAX model, read off its jaxpr: proved bounds, and training penalties.

A model passes through `terms` (constants evaluated), `rules` (primitives to `steps`), `folding`
and `walk` (constants composed). `proofs` walks with proved norms, `penalties` with estimated ones.
"""

from lipjax.bounds.penalties import Estimate, estimate, penalty, warm_start
from lipjax.bounds.proofs import Bound, Layer, upper_bound

__all__ = ["Bound", "Estimate", "Layer", "estimate", "penalty", "upper_bound", "warm_start"]
