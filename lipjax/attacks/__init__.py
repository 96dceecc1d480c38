"""Adversarial attacks in ℓ1, ℓ2 and ℓ∞."""

from lipjax.attacks.evasion import Attack, attack, perturb

__all__ = ["Attack", "attack", "perturb"]
