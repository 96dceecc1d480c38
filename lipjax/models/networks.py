"""A Flax module with its variables: a model that can be called, passed to `jit` and saved."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array

import lipjax
from lipjax.errors import InputError
from lipjax.models.ensembles import SETTINGS, Bagging, Pretrained, Stacking, member_name
from lipjax.models.registry import architecture_fields

Variables = Mapping[str, Any]


# Equal only to itself, as any function is: arrays can be neither compared nor hashed.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Network:
    """The function `x -> module.apply(variables, x)`, as a pytree. Make one with `bind`.

    Attributes:
        module: the architecture.
        variables: its weights, by collection.
        input_shape: the shape of one example; None for a bag of members that do not state it.
    """

    module: nn.Module = dataclasses.field(metadata={"static": True})
    variables: Variables
    input_shape: tuple[int, ...] | None = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Any) -> Any:
        return self.module.apply(self.variables, x)

    @property
    def params(self) -> Any:
        """The variables that training changes."""
        return self.variables.get("params", {})

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    def with_params(self, params: Any) -> "Network":
        return dataclasses.replace(self, variables={**self.variables, "params": params})

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({type(self.module).__name__}, "
            f"input_shape={self.input_shape}, {self.parameter_count:,} parameters)"
        )


class _Ensemble(Network):
    @property
    def members(self) -> tuple[Callable[[Any], Any], ...]:
        """The members, each a model of its own."""
        return tuple(self._member(i, f) for i, f in enumerate(self.module.members))

    def _member(self, index: int, f: Any) -> Callable[[Any], Any]:
        if isinstance(f, nn.Module):
            return bind(f, self._part(member_name(index)), self.input_shape)
        return f.function if isinstance(f, Pretrained) else f

    def _part(self, name: str) -> Variables:
        return {kind: tree[name] for kind, tree in self.variables.items() if name in tree}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bag(_Ensemble):
    """A `Bagging` module with its variables."""

    @property
    def weights(self) -> np.ndarray:
        return np.asarray(self.variables[SETTINGS]["weights"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stack(_Ensemble):
    """A `Stacking` module with its variables."""

    @property
    def budget(self) -> float:
        """Eq. 8's limit on the meta-learner's constant; infinite unless `lipjax.stack` set it."""
        return float(self.variables.get(SETTINGS, {}).get("budget", np.inf))

    @property
    def output_norm(self) -> float:
        """The norm, on the meta-learner's input and output, of `budget` and `meta_constant`."""
        return float(self.variables.get(SETTINGS, {}).get("output_norm", 1))

    @property
    def meta(self) -> Network:
        """The meta-learner, a model of the members' outputs."""
        width = sum(int(np.prod(output_shape(f, self.input_shape))) for f in self.members)
        return bind(self.module.meta, self._part("meta"), (width,))

    @functools.cached_property
    def meta_constant(self) -> float:
        """A proved bound on the meta-learner's constant: from its weights, never from a file."""
        return proved_constant(self.meta, self.output_norm)


def bind(module: nn.Module, variables: Variables, input_shape: Sequence[int] | None) -> Network:
    """Join a module and its variables. An ensemble's module gives a `Bag` or a `Stack`."""
    kind = {Bagging: Bag, Stacking: Stack}.get(type(module), Network)
    shape = None if input_shape is None else tuple(map(int, input_shape))
    return kind(_hashable(module), variables, shape)


def initialise(module: nn.Module, input_shape: Sequence[int], key: Array | int = 0) -> Network:
    """Return `module` with fresh weights, for examples of shape `input_shape`."""
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a flax.linen module, but got a {type(module).__name__}.")
    variables = _fresh_variables(_hashable(module), tuple(input_shape), as_key(key))
    return bind(module, variables, input_shape)


def as_key(key: Array | int) -> Array:
    """Return a typed random key, given one, a raw one or an integer seed."""
    if isinstance(key, int | np.integer):
        return jax.random.key(key)
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if typed else jax.random.wrap_key_data(key)


def output_shape(f: Callable[[Any], Any], input_shape: Any) -> tuple[int, ...]:
    """Return the shape of the output for one example, without running the model."""
    x = jax.ShapeDtypeStruct((1, *input_shape), np.float32)
    return jax.eval_shape(lambda x: f(x), x).shape[1:]


def proved_constant(network: Network, norm: float) -> float:
    """Return `lipjax.upper_bound`'s value for a network that knows its input's shape."""
    example = np.zeros((1, *(network.input_shape or ())), np.float32)
    return float(lipjax.upper_bound(network, example, norm=norm).value)


# This code runs once: optimising it would take a second or more, and save milliseconds.
@functools.partial(
    jax.jit, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 0}
)
def _fresh_variables(module: nn.Module, input_shape: tuple[int, ...], key: Array) -> Variables:
    return module.init(key, jax.numpy.zeros((1, *input_shape), np.float32))


def _hashable(value: Any) -> Any:
    """Turn lists into tuples throughout a module, which `jit` must be able to hash."""
    with contextlib.suppress(TypeError):
        hash(value)
        return value
    if isinstance(value, nn.Module):
        fields = {name: _hashable(item) for name, item in architecture_fields(value).items()}
        return dataclasses.replace(value, **fields, parent=None, name=None)
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value
