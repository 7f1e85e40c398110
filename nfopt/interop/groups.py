"""An optax optimizer as a group's rule."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nfopt.dtypes import cast_like
from nfopt.errors import NfoptError
from nfopt.hypers import Hyper, Kind, cast
from nfopt.interop import names
from nfopt.rules.base import GROUP, JointRule, JointState
from nfopt.trees import Keys, key_name, lookup, nest

Arrays = Mapping[str, jax.Array]


class OptaxRule(JointRule):
    """Builds the transformation anew in each trace, from the hyperparameters of that step.

    Its state is taken apart into plain dicts. An array under a parameter's keys goes to that
    parameter, named by the rest of its path, such as `optax.0.mu`. The others belong to the group.
    """

    _factory: ClassVar[Any]
    _declared: ClassVar[dict[str, Hyper]]

    def __init__(self, **values: Any) -> None:
        self.values = values

    def _transformation(self, params: Arrays) -> Any:
        dtype = max((x.dtype for x in params.values()), key=lambda dtype: dtype.itemsize)
        values = {name: cast(value, dtype) for name, value in self.values.items()}
        if "lr" in values:
            values["learning_rate"] = values.pop("lr")
        return type(self)._factory(**values)

    def init_all(self, params: Arrays, keys: Mapping[str, Keys]) -> JointState:
        with self._refusals():
            transformation, tree = self._transformation(params), _nested(params, keys)
            state = transformation.init(tree)
            jax.eval_shape(transformation.update, tree, state, tree)
        return _split(state, params, keys)

    def update_all(
        self, params: Arrays, grads: Arrays, state: JointState, keys: Mapping[str, Keys]
    ) -> tuple[Arrays, JointState]:
        with self._refusals():
            transformation, tree = self._transformation(params), _nested(params, keys)
            shapes = jax.eval_shape(transformation.init, tree)
            held = [state[owner][name] for owner, name in _places(shapes, params, keys)]
            old = jax.tree.unflatten(jax.tree.structure(shapes), held)
            updates, new = transformation.update(_nested(grads, keys), old, tree)
        new = jax.tree.map(lambda a, b: a if a.dtype == b.dtype else cast_like(a, b), new, old)
        return {path: lookup(updates, keys[path]) for path in params}, _split(new, params, keys)

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        name = type(self).__name__
        try:
            yield
        except jax.errors.ConcretizationTypeError as error:
            raise NfoptError(
                f"{name} needs a Python value for a hyperparameter that is scheduled or "
                "overridden. Give it a plain number."
            ) from error
        except (TypeError, ValueError, AttributeError) as error:
            raise NfoptError(
                f"{name} does not run on just params and gradients with these settings. (A line "
                f"search, or anything that needs the loss, cannot be a group.) It says: {error}"
            ) from error


def _nested(arrays: Arrays, keys: Mapping[str, Keys]) -> Any:
    if "" in arrays and not keys[""]:
        return arrays[""]
    return nest((keys[path][:-1], {keys[path][-1]: array}) for path, array in arrays.items())


def _places(state: Any, params: Arrays, keys: Mapping[str, Keys]) -> Iterator[tuple[str, str]]:
    """For each array of the state, its parameter's path or `GROUP`, and its name there."""
    owners = {keys[path]: path for path in params if keys[path]}
    lengths = sorted({len(own) for own in owners}, reverse=True)
    for key_path, leaf in jax.tree_util.tree_leaves_with_path(state):
        words = tuple(map(key_name, key_path))
        is_dict = [isinstance(key, jax.tree_util.DictKey) for key in key_path]
        spans = ((i, i + n) for n in lengths for i in range(len(words) - n + 1))
        span = next(((i, j) for i, j in spans if all(is_dict[i:j]) and words[i:j] in owners), None)
        if span is None:
            is_bare = not owners and jnp.shape(leaf) == params[""].shape != ()
            yield "" if is_bare else GROUP, ".".join(("optax", *words))
        else:
            start, end = span
            yield owners[words[start:end]], ".".join(("optax", *words[:start], *words[end:]))


def _split(state: Any, params: Arrays, keys: Mapping[str, Keys]) -> JointState:
    parts: JointState = {owner: {} for owner in (GROUP, *params)}
    places = _places(state, params, keys)
    for (owner, name), leaf in zip(places, jax.tree.leaves(state), strict=True):
        is_key = jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
        parts[owner][name] = leaf if is_key else jnp.asarray(leaf, jnp.result_type(leaf))
    return parts


def as_rule(opt: Any) -> type[OptaxRule] | None:
    """The rule for optax's name, factory or ready transformation; `None` for anything else."""
    if names.is_optax_name(opt):
        return _for_factory(names.optimizers()[names.find("optimizer", opt, names.optimizers())])
    if inspect.isfunction(opt) or isinstance(opt, functools.partial):
        return _for_factory(opt)
    if isinstance(opt, tuple) and callable(getattr(opt, "update", None)):
        return _rule("GradientTransformation", lambda: opt, {}, None)
    return None


@functools.cache
def _for_factory(factory: Callable[..., Any]) -> type[OptaxRule]:
    arguments = [
        argument
        for argument in inspect.signature(factory).parameters.values()
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    ]
    declared = {"lr" if a.name == "learning_rate" else a.name: _declaration(a) for a in arguments}
    public = next((name for name, f in names.optimizers().items() if f is factory), None)
    return _rule(
        public or getattr(factory, "__name__", "an optax factory"), factory, declared, public
    )


def _rule(name: str, factory: Any, declared: dict[str, Hyper], public: str | None) -> Any:
    members = {"_factory": staticmethod(factory), "_declared": declared, "_config_name": public}
    return type(name, (OptaxRule,), members)


def _declaration(argument: inspect.Parameter) -> Hyper:
    name, default = argument.name, argument.default
    default = MISSING if default is argument.empty else default
    if name == "learning_rate":
        return Hyper(default, "[0, inf)", optional=default is None)
    kind: Kind = "flag" if isinstance(default, bool) else "free"
    # Here a function is no schedule, and a number is no rate.
    is_setting = name.endswith(("mask", "dtype", "_fn", "key", "seed", "_numbers", "optimizer"))
    if kind == "free" and (is_setting or callable(default) or isinstance(default, tuple | str)):
        kind = "static"
    return Hyper(default, optional=True, kind=kind)
