"""An optax optimizer as a group's rule."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import cast_like
from nfopt.arrays.trees import RESERVED, Keys, is_array, key_name, lookup, nest
from nfopt.errors import NfoptError, brief
from nfopt.hypers import Adapter, Hyper, Hypers, Kind, arguments_of, cast
from nfopt.jaxprs.trace import Trace
from nfopt.rules import optax_names as names
from nfopt.rules.base import GroupRule, GroupState

Arrays = Mapping[str, jax.Array]
_RANGES = dict.fromkeys(("b1", "b2"), "[0, 1)") | dict.fromkeys(
    ("eps", "weight_decay", "momentum"), "[0, inf)"
)
_ASKS_FOR_LOSS = re.compile(r"missing .*'(value|value_fn|grad_fn|loss)'|obj_fn")


class OptaxRule(Adapter, GroupRule):
    """Builds the transformation anew in each trace, from the hyperparameters of that step.

    Its state is taken apart into plain dicts. An array under a parameter's keys goes to that
    parameter, named by the rest of its path, as in `optax.adam.0.mu`. The others are the group's.
    """

    _factory: ClassVar[Any]

    @classmethod
    def is_alike_for_all(cls, values: Hypers) -> bool:
        by_path = (x for name, x in values.items() if name.endswith(("mask", "_numbers", "_fn")))
        return cls.config_name is not None and all(x is None for x in by_path)

    def _transformation(self, params: Arrays, **changes: Any) -> Any:
        dtype = max((x.dtype for x in params.values()), key=lambda dtype: dtype.itemsize)
        values = {name: cast(value, dtype) for name, value in (self.values | changes).items()}
        factory = type(self)._factory
        if "lr" in values and "lr" not in inspect.signature(factory).parameters:
            values["learning_rate"] = values.pop("lr")
        return factory(**values)

    def init_all(self, params: Arrays, keys: Any, scheduled: Collection[str]) -> GroupState:
        name, tree = type(self).__name__, _nested(params, keys)
        for key, value in self.values.items():
            is_text = any(isinstance(x, str) for x in jax.tree.leaves(value))
            is_flag = type(value) is bool and type(self.hyperparameters[key].default) is not bool
            if key.endswith("mask") and (is_text or is_flag):
                raise NfoptError(
                    f"{key} takes no globs or flags, got {brief(value)}. Use groups instead."
                )
        values = sorted(self.values.items())
        varying = {k: x for k, x in values if k in scheduled or isinstance(x, jax.core.Tracer)}
        with self._refusals():
            state = self._transformation(params).init(tree)
            trace = Trace(
                lambda x: self._transformation(params, **x).update(tree, state, tree), varying
            )
        if jax.tree.map(jnp.shape, trace.shapes[0]) != jax.tree.map(jnp.shape, tree):
            raise NfoptError(f"{name} takes gradients of another shape, such as one per example.")
        for index, key in enumerate(varying):
            if not any(jax.tree.leaves(dependent := trace.dependent_results(index))):
                raise NfoptError(
                    f"{name} does not read {key} when it updates, so a schedule or an override "
                    "would do nothing. Give it a plain number."
                )
            if key in scheduled and _weighs_average(dependent):
                raise NfoptError(
                    f"{name} is schedule-free: it would read the schedule of {key} a step ahead "
                    f"too, and a group gets only this step's value. Give {key} a plain number, "
                    "with warmup_steps for a warm-up. Or, in Python, pass the ready transformation "
                    "with its schedule as opt."
                )
        return self._split(state, params, keys)

    def update_all(
        self, params: Arrays, grads: Arrays, state: GroupState, keys: Mapping[str, Keys]
    ) -> tuple[Arrays, GroupState]:
        with self._refusals():
            transformation, tree = self._transformation(params), _nested(params, keys)
            old = self._joined(state, params, keys)
            updates, new = transformation.update(_nested(grads, keys), old, tree)
        new = jax.tree.map(lambda a, b: a if a.dtype == b.dtype else cast_like(a, b), new, old)
        moves = {path: lookup(updates, keys[path]) for path in params}
        return moves, self._split(new, params, keys)

    def find_averages(self, params: Arrays, state: GroupState, keys: Mapping[str, Keys]) -> Arrays:
        nodes = jax.tree.leaves(self._joined(state, params, keys), _is_schedule_free)
        averages: dict[str, jax.Array] = {}
        for node in filter(_is_schedule_free, nodes):  # A mask leaves some params out of one.
            own = {p: x for p, x in params.items() if is_array(lookup(node.z, keys[p]))}
            node = node._replace(z=_nested({p: lookup(node.z, keys[p]) for p in own}, keys))
            tree = names.import_optax().contrib.schedule_free_eval_params(node, _nested(own, keys))
            averages |= {path: lookup(tree, keys[path]) for path in own}
        return averages

    def _joined(self, state: GroupState, params: Arrays, keys: Mapping[str, Keys]) -> Any:
        """The state in optax's classes."""
        shapes = jax.eval_shape(self._transformation(params).init, _nested(params, keys))
        held = [state[owner][name] for owner, name in self._places(shapes, params, keys)]
        return jax.tree.unflatten(jax.tree.structure(shapes), held)

    def _places(self, state: Any, params: Arrays, keys: Any) -> Iterator[tuple[str, str]]:
        """For each array of the state, its parameter's path or `RESERVED`, and its name there."""
        prefix = self.config_name or "optax"  # so that adopt never mixes two optimizers up
        owners = {keys[path]: path for path in params if keys[path]}
        lengths = sorted({len(own) for own in owners}, reverse=True)
        for key_path, leaf in jax.tree_util.tree_leaves_with_path(state):
            words = tuple(map(key_name, key_path))
            is_dict = [isinstance(key, jax.tree_util.DictKey) for key in key_path]
            spans = ((i, i + n) for n in lengths for i in range(len(words) - n + 1))
            span = next(
                ((i, j) for i, j in spans if all(is_dict[i:j]) and words[i:j] in owners), None
            )
            if span is None:
                is_bare = not owners and jnp.shape(leaf) == params[""].shape != ()
                yield "" if is_bare else RESERVED, ".".join((prefix, *words))
            else:
                start, end = span
                yield owners[words[start:end]], ".".join((prefix, *words[:start], *words[end:]))

    def _split(self, state: Any, params: Arrays, keys: Mapping[str, Keys]) -> GroupState:
        parts: GroupState = {owner: {} for owner in (RESERVED, *params)}
        places = self._places(state, params, keys)
        for (owner, name), leaf in zip(places, jax.tree.leaves(state), strict=True):
            is_key = jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
            parts[owner][name] = leaf if is_key else jnp.asarray(leaf, jnp.result_type(leaf))
        return parts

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
            fix = "Check them against its documentation."
            if _ASKS_FOR_LOSS.search(str(error)):
                fix = (
                    "A group gets just params and gradients, so a line search, or anything else "
                    "that needs the loss, cannot work. Choose another optimizer."
                )
            says = " ".join(str(error).split()).rstrip(".")
            raise NfoptError(
                f"{name} does not run with these settings. It says: {says}. {fix}"
            ) from error


def _weighs_average(marked: Any) -> bool:
    """Whether a schedule-free optimizer takes a value as its rate, by what depends on it."""
    nodes = jax.tree.leaves(marked, _is_schedule_free)
    return any(node.max_lr for node in filter(_is_schedule_free, nodes))


def _is_schedule_free(node: Any) -> bool:
    return isinstance(node, names.import_optax().contrib.ScheduleFreeState)


def _nested(arrays: Arrays, keys: Mapping[str, Keys]) -> Any:
    if "" in arrays and not keys[""]:
        return arrays[""]
    return nest((keys[path][:-1], {keys[path][-1]: array}) for path, array in arrays.items())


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
    arguments = arguments_of(factory).items()
    declared = {"lr" if k == "learning_rate" else k: _declaration(k, x) for k, x in arguments}
    public = next((name for name, f in names.optimizers().items() if f is factory), None)
    name = public or getattr(factory, "__name__", "an optax factory")
    return _rule(name, factory, declared, public)


def _rule(name: str, factory: Any, declared: dict[str, Hyper], public: str | None) -> Any:
    members = {"hyperparameters": declared, "config_name": public}
    return type(name, (OptaxRule,), {**members, "_factory": staticmethod(factory)})


def _declaration(name: str, default: Any) -> Hyper:
    if name in ("learning_rate", "lr"):
        return Hyper(default, "[0, inf)", optional=default is None)
    kind: Kind = "flag" if isinstance(default, bool) and not name.endswith("mask") else "free"
    # Here a function is no schedule, and a number is no rate.
    is_setting = name.endswith(("mask", "dtype", "_fn", "key", "seed", "_numbers", "optimizer"))
    if kind == "free" and (is_setting or callable(default) or isinstance(default, tuple | str)):
        kind = "static"
    return Hyper(default, _RANGES.get(name, Hyper.within), optional=True, kind=kind)
