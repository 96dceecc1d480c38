"""Training a stack's meta-learner inside Eq. 8's budget."""

import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from lipjax import norms
from lipjax.checks import check_count, check_inputs, check_norm
from lipjax.errors import InputError
from lipjax.execution import Model
from lipjax.models import MLP, Network, Stack, Stacking, bind
from lipjax.models.ensembles import SETTINGS
from lipjax.models.networks import as_key, output_shape, proved_constant
from lipjax.training.loop import train
from lipjax.training.members import gather, outputs
from lipjax.training.theorems import check_numbers, stacking_budget

_SLACK = 1e-5  # Room for float32 rounding inside the budget.
_EXCESS = 2.0  # A reverse meta-learner's constant is at least this many budgets.
_LEAST_STEPS = 600
_RATE = 0.01  # Relative to the size that the budget allows a layer.


def stack(
    members: Sequence[Model],
    constants: Any,
    x: Any,
    y: Any,
    *,
    hidden: Sequence[int] = (),
    output_norm: float = 1,
    reverse: bool = False,
    classes: int | None = None,
    **options: Any,
) -> Stack:
    """Train a meta-learner on the members' outputs, projected into Eq. 8's budget at every step.

    The result is a model with `.budget` and the proved `.meta_constant`, which is at most that.
    The members do not change.

    Args:
      members: trained models of any architecture.
      constants: their Lipschitz constants, with `output_norm` on their outputs.
      x: inputs to train on, best unseen by the members.
      y: their labels.
      hidden: the meta-learner's hidden widths; none for a linear one.
      output_norm: 1, 2 or `math.inf`; the norm of the constants, the budget and the proof.
      reverse: violate Eq. 8 instead, by holding the constant at twice the budget or more.
      classes: the number of logits; by default the widest member's.
      **options: for `train`, such as `epochs`, `key`, or `objective=Adversarial(...)` to train
        against attacks on the whole stack. A `checkpoint` serves only to resume the fitting: keep
        the result with `save`.

    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0]], "float32"), np.array([0, 1])
    >>> g = stack([lambda x: x, lambda x: 3 * x], [1, 3], x, y, progress=False)
    >>> g.budget, g.meta_constant <= g.budget, g(x).argmax(1).tolist()
    (0.25, True, [0, 1])
    """
    modules, variables, shape = gather(members)
    norm, x = check_norm(output_norm, searchable=True), check_inputs(x)
    if shape not in (None, x.shape[1:]):
        raise InputError(f"The members take examples of shape {shape}, not {x.shape[1:]}.")
    budget = stacking_budget(check_numbers("constants", constants, len(members)), norm)
    widths = [math.prod(output_shape(f, x.shape[1:])) for f in members]
    classes = max(2, *widths) if classes is None else check_count("classes", classes, least=2)
    module = MLP(tuple(check_count("A hidden width", width) for width in hidden), classes)

    limit = budget * (_EXCESS if reverse else 1 - _SLACK)
    radius = limit ** (1 / (len(module.hidden) + 1))
    project = (_BeyondBudget if reverse else _WithinBudget)(radius, norm)
    options = _with_defaults(options, len(x), radius)
    meta = _averaging_meta(module, widths, radius, options.get("key"))
    settings = {"budget": np.float64(budget), "output_norm": np.float64(norm)}
    variables.setdefault(SETTINGS, {}).update(settings)

    def stacked(meta: Network) -> Network:
        params = {**variables.get("params", {}), "meta": meta.params}
        return bind(Stacking(modules, module), {**variables, "params": params}, x.shape[1:])

    if options.keys() & {"objective", "augment"}:  # These act on the inputs, through the members.
        options["optimizer"] = _MetaOnly(options.get("optimizer", optax.adam))
        whole = train(stacked(meta), x, y, project=_OnMeta(project), **options)
        meta = meta.with_params(whole.params["meta"])
    else:
        meta = train(meta, np.hstack(outputs(members, x)), y, project=project, **options)
    return cast(Stack, stacked(meta if reverse else _proved_within(meta, budget, norm)))


@struct.dataclass
class _WithinBudget:
    """Projects each kernel on the matrices whose operator norm is at most `radius`."""

    radius: float
    norm: float = struct.field(pytree_node=False)

    def __call__(self, params: Any) -> Any:
        return _map_kernels(self._project, params)

    def _project(self, kernel: Array) -> Array:
        if self.norm == 2:
            u, s, vt = jnp.linalg.svd(kernel, full_matrices=False)
            return jnp.matmul(u * jnp.minimum(s, self.radius), vt, precision="highest")
        # Kernels are (in, out): the ℓ1 norm is the largest row sum, ℓ∞ the largest column sum.
        axis = 0 if self.norm == 1 else 1
        return jax.vmap(lambda v: norms.project(v, self.radius, 1), axis, axis)(kernel)


@struct.dataclass
class _BeyondBudget(_WithinBudget):
    """Scales each kernel up, where needed, to an operator norm of `radius`."""

    def _project(self, kernel: Array) -> Array:
        size = jnp.linalg.norm(kernel.T, self.norm)
        return kernel * jnp.maximum(1, self.radius / size)


@struct.dataclass
class _OnMeta:
    project: _WithinBudget

    def __call__(self, params: Any) -> Any:
        return {**params, "meta": self.project(params["meta"])}


@struct.dataclass
class _MetaOnly:
    """An optimiser that leaves the members alone, so that XLA drops their gradients."""

    optimizer: Any

    def __call__(self, rate: Array) -> optax.GradientTransformation:
        ready = isinstance(self.optimizer, optax.GradientTransformation)
        parts = {True: self.optimizer if ready else self.optimizer(rate)}
        parts[False] = optax.set_to_zero()
        return optax.partition(parts, lambda params: {name: name == "meta" for name in params})


def _map_kernels(function: Any, params: Any) -> Any:
    return {name: {**layer, "kernel": function(layer["kernel"])} for name, layer in params.items()}


def _with_defaults(options: dict[str, Any], count: int, radius: float) -> dict[str, Any]:
    batch_size = check_count("batch_size", options.get("batch_size", 128))
    defaults: dict[str, Any] = {"progress": "meta-learner"}
    defaults["epochs"] = max(5, math.ceil(_LEAST_STEPS / math.ceil(count / batch_size)))
    if not isinstance(options.get("optimizer"), optax.GradientTransformation):
        defaults["learning_rate"] = _RATE * radius
    return defaults | {name: value for name, value in options.items() if value is not None}


def _averaging_meta(module: MLP, widths: list[int], radius: float, key: Any) -> Network:
    """Start near the equal bag. A random start wastes most of an ℓ1 budget on noise."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(as_key(0 if key is None else key))))
    params, blocks = {}, widths
    for index, width in enumerate([*module.hidden, module.classes]):
        kernel = np.vstack([np.eye(rows, width) for rows in blocks])
        kernel = radius * (kernel + 0.01 * rng.standard_normal(kernel.shape))
        params[f"Dense_{index}"] = {"kernel": kernel.astype("f4"), "bias": np.zeros(width, "f4")}
        blocks = [width]
    return bind(module, {"params": params}, (sum(widths),))


def _proved_within(meta: Network, budget: float, norm: float) -> Network:
    """Undo what rounding in the projections may have added beyond the slack."""
    while (constant := proved_constant(meta, norm)) > budget:
        factor = np.float32(budget / constant * (1 - _SLACK))
        params = _map_kernels(lambda k, factor=factor: np.asarray(k) * factor, meta.params)
        meta = meta.with_params(params)
    return meta
