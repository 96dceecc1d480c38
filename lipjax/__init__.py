"""How far can a model's output move when its input moves?

Every number says what it is: proved (an upper bound), witnessed (a lower bound, with the
inputs that show it) or estimated.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lipjax import datasets, errors, models, training
    from lipjax.attacks import attack
    from lipjax.auditing import audit
    from lipjax.bounds import penalty, upper_bound
    from lipjax.certificates import certify
    from lipjax.estimates import local_lipschitz, lower_bound
    from lipjax.execution import predict, tuned
    from lipjax.loading import load
    from lipjax.training import bag, stack

__version__ = "0.1.0"
__all__ = [
    "attack",
    "audit",
    "bag",
    "certify",
    "datasets",
    "errors",
    "load",
    "local_lipschitz",
    "lower_bound",
    "models",
    "penalty",
    "predict",
    "stack",
    "training",
    "tuned",
    "upper_bound",
]

# Names load on first use, so that `lipjax --help` does not wait for JAX.
_HOMES = {
    "attack": "attacks",
    "audit": "auditing",
    "bag": "training",
    "certify": "certificates",
    "load": "loading",
    "local_lipschitz": "estimates",
    "lower_bound": "estimates",
    "penalty": "bounds",
    "predict": "execution",
    "stack": "training",
    "tuned": "execution",
    "upper_bound": "bounds",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"lipjax.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"lipjax.{name}")
    raise AttributeError(f"module 'lipjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
