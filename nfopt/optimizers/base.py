"""The optimizer that users hold: a thin shell around a plan."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from nfopt import names
from nfopt.arrays import devices as device_axis
from nfopt.arrays.trees import RESERVED, Flat, PyTree
from nfopt.engine import layout, packing, single, wrapping
from nfopt.engine.adoption import adopt_along
from nfopt.engine.describe import describe
from nfopt.engine.layout import States, shardings_of
from nfopt.engine.stepper import Stepper
from nfopt.errors import NfoptError, brief, located, printable, suggest
from nfopt.hypers import declared
from nfopt.optimizers import nfnets
from nfopt.optimizers.holder import Holder
from nfopt.plan import overrides as overriding
from nfopt.plan.build import build_plan
from nfopt.plan.export import write_config
from nfopt.plan.idle import idle_settings
from nfopt.plan.params import read_params, select
from nfopt.plan.parts import Layer
from nfopt.rules.base import Rule
from nfopt.wrappers.run import Run


class Optimizer(Holder):
    """The base of every optimizer.

    Args:
        params: A pytree of arrays or of their shapes, or a list of groups that each have a
            `"params"` subtree. Only shapes, dtypes and shardings are kept.
        defaults: The top level's hyperparameters and, unless the class has a rule, its `"opt"`.
        groups: Mappings that pick parameters and give them other settings. The first that fits
            wins, and the rest take the top level.
        lr_scales: Factors on the learning rate, by glob. Those of all matching globs multiply.
        replicated: Whether the params carry pmap's leading device axis. By default, true if
            they all look like what pmap returns over the local devices.
    """

    _rule: ClassVar[type[Rule] | None] = None

    def __init__(
        self,
        params: PyTree,
        defaults: Mapping[str, Any] | None = None,
        *,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None:
        top = dict(defaults or {})
        if rule := self._as_rule(self, top):
            if "opt" in top:
                raise NfoptError(f"{type(self).__name__} takes no opt. Give it to a group.")
            top["opt"] = rule
        model, specs = read_params(params, groups, replicated)
        vars(self).update(_stepper=Stepper(build_plan(model, top, specs, lr_scales)), _held=None)
        for name in self._hyperparameters:
            vars(self).pop(name, None)
        for finding in idle_settings(self._plan):
            warnings.warn(finding, stacklevel=3)

    @classmethod
    def _as_rule(cls, instance: Any = None, given: Any = ()) -> type[Rule] | None:
        if instance is None:
            cls._require_plain_step("be a group's opt")
        return nfnets.as_rule(cls, instance, given) if nfnets.has_own_maths(cls) else cls._rule

    @classmethod
    def _require_plain_step(cls, task: str) -> None:
        if cls.step is not Optimizer.step:
            raise NfoptError(
                f"{cls.__name__} overrides step, which would not be called, so it cannot {task}. "
                "Move that code into update_param, or into an nfopt.Rule."
            )

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _stepper=Stepper(self._plan))
        return twin

    def _select(self, what: str, tree: Flat, lead: tuple[int, ...] = ()) -> dict[str, Any]:
        return select(what, tree, self._plan.model, self._plan.trained, lead)

    def _checked(self, params: Flat, states: States) -> dict[str, Any]:
        """The trained params, once they and `states` are checked. Both may have a device axis."""
        lead = layout.device_axis(states)
        self._layout.check(states, lead)
        return self._select("parameter", params, lead)

    def _shared(self, states: States) -> dict[str, Any]:
        """The whole-tree values, without a device axis."""
        states = nfnets.upgrade_states(self._layout, states)
        lead = layout.device_axis(states)
        self._layout.check(states, lead)
        shared = packing.whole_tree_values(states)
        return device_axis.gather(shared) if lead else shared

    # Pure functions of their arguments.

    def init(self, params: PyTree, *, shardings: States | None = None) -> States:
        """Fresh states. Works under `jax.eval_shape`, jit and pmap.

        Buffers are made in place: sharded like their parameters, or as `shardings` from
        `state_shardings` say.
        """
        if shardings is not None and not self._layout.has_structure(shardings):
            raise NfoptError("shardings must be what this optimizer's state_shardings returned.")
        return self._layout.fresh(self._select("parameter", Flat.of(params)), shardings)

    def state_shardings(
        self,
        params: PyTree = None,
        *,
        mesh: jax.sharding.Mesh | None = None,
        shard_over: Hashable = None,
    ) -> States:
        """The states' layout on a mesh, for jit's `out_shardings`, for `init` and for restoring.

        A buffer with its parameter's shape is sharded like it, and a sketch keeps the split of
        the columns. The rest are replicated.

        Args:
            params: The params, or their shardings. By default, those seen at construction.
            mesh: By default, that of the params. Those that are not on it count as replicated.
            shard_over: A mesh axis over which to split the buffers as well, each along its first
                dimension that divides evenly. With the data axis, that is ZeRO-1.
        """
        placed = shardings_of(self._plan, params, mesh)
        return self._layout.shardings(placed, mesh, shard_over)

    def step(
        self,
        params: PyTree,
        grads: PyTree,
        states: States,
        itr: Any = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        grad_fn: Callable[[PyTree], PyTree] | None = None,
        weight: Any = None,
    ) -> tuple[PyTree, States]:
        """Makes one update, and returns the new `(params, states)`. Changes no argument.

        Args:
            params: The parameters, which come back in the same containers.
            grads: Their gradients, already reduced over devices. Where one is `None`, that
                parameter and its state stay as they are.
            states: From `states()`, `init` or the last step.
            itr: The step number for schedules, from 0. By default, the count of updates made.
            overrides: Numbers that replace hyperparameters without recompiling: `{"lr": x}` for
                every group that has it, `{"head": {"lr": x}}` for one. `"lr_scale"` multiplies
                the scheduled rate.
            grad_fn: For `SAM`: returns the gradients at other params, for the same batch.
            weight: For `Accumulate`: the weight of these gradients in the mean.
        """
        keywords = {"grad_fn": grad_fn, "weight": weight}
        return self._step(self._plan.layers, params, grads, states, itr, overrides, **keywords)

    def _step(
        self,
        layers: Sequence[Layer],
        params: PyTree,
        grads: PyTree,
        states: States,
        itr: Any,
        overrides: Any,
        gate: jax.Array | None = None,
        **keywords: Any,
    ) -> tuple[PyTree, States]:
        """`step`, through some of the wrappers. Where `gate` is false, it changes nothing."""
        tree = Flat.of(params)
        trained = self._select("parameter", tree)
        gradients = self._select("gradient", Flat.of(grads))
        states = nfnets.upgrade_states(self._layout, states)
        self._layout.check(states)
        changes = overriding.resolve(self._plan, overrides)
        keywords = {name: value for name, value in keywords.items() if value is not None}
        wrapping.check_keywords(layers, keywords)

        def call(nearby_grads: dict[str, Any], params_only: bool) -> Run:
            trees = (trained, gradients, *([] if params_only or not grad_fn else [nearby_grads]))
            entries, shared = self._layout.split(packing.fit_for(self._plan, states, *trees))
            run = Run(trained, gradients, entries, shared, nearby_grads, gate)
            return self._stepper(layers, run, itr, changes, keywords, params_only)

        nearby_grads = {}
        if (grad_fn := keywords.pop("grad_fn", None)) is not None:
            second = grad_fn(tree.rebuild(call({}, params_only=True).params))
            with located("What grad_fn returned"):
                nearby_grads = self._select("gradient", Flat.of(second))
            keywords["grad_fn"] = ()  # It has been called.
        run = call(nearby_grads, params_only=False)
        new = packing.pack_like(self._layout.join(run.entries, run.shared), states)
        return tree.rebuild(run.params), new

    def adopt(self, params: PyTree, old_states: States) -> States:
        """States for this optimizer from another's: after regrouping, unfreezing or a new head.

        A parameter keeps its buffers and count if they all still fit, and else starts afresh.
        The logger `nfopt` says at level INFO what was kept, made and dropped. If the old states
        carry pmap's or vmap's leading axis, so do the new ones, and each entry keeps its own.
        """
        if not isinstance(old_states, Mapping):
            raise NfoptError(
                "adopt takes (params, old_states), and the states must be the dict from "
                f"opt.states(); got a {type(old_states).__name__}."
            )
        old_states = packing.unpack(nfnets.upgrade_states(self._layout, old_states))
        if RESERVED not in old_states:
            raise NfoptError(f"These are not an optimizer's states: they have no {RESERVED!r}.")
        tree = Flat.of(params)
        trained = self._select("parameter", tree, self._axis_of(tree))
        return adopt_along(self._layout, trained, old_states)

    def _axis_of(self, params: Flat) -> tuple[int, ...]:
        """The leading axis that `params` carry, as a shape: `(n,)` or `()`."""
        shapes = {
            path: getattr(params.leaves.get(path), "shape", ()) for path in self._plan.trained
        }
        if all(len(shapes[path]) == x.ndim + 1 for path, x in self._plan.trained.items()):
            return next(iter(shapes.values()), ())[:1]
        return ()

    def metrics(
        self, states: States, itr: Any = None, *, overrides: Mapping[str, Any] | None = None
    ) -> dict[str, jax.Array]:
        """Scalars for a logger, safe under jit.

        `lr/<group>` is the rate that `step` would use with these arguments. `SkipNonFinite` adds
        `skipped_steps`, and a sketch with `track_error` adds `sketch_error/<path>/<buffer>`.
        """
        shared = self._shared(states)
        itr = shared["count"] if itr is None else itr
        changes = overriding.resolve(self._plan, overrides)
        metrics = {}
        for group in self._plan.active:
            lr = single.group_values(group, itr, changes.get(group.name, {})).get("lr")
            if lr is not None:
                metrics[f"lr/{group.name}"] = jnp.asarray(lr, float)
        metrics.update(self._layout.sketch_errors(states))
        for layer in self._plan.layers:
            metrics.update(layer.wrapper(**layer.hypers).metrics(shared))
        return metrics

    def eval_params(self, params: PyTree, states: States) -> PyTree:
        """The weights to evaluate: the EMA, else Lookahead's slow weights, else `params`."""
        layer = self._plan.layer("ema") or self._plan.layer("lookahead")
        if layer is None:
            return params
        tree = Flat.of(params)
        run = Run(self._checked(tree, states), {}, *self._layout.split(states))
        return tree.rebuild(
            self._stepper.apply(wrapping.trailing_weights, layer, run, params_only=True).params
        )

    # Hyperparameters.

    def get_hyper(self, path: str, name: str) -> Any:
        """One hyperparameter of the parameter at `path`, as it was given."""
        values = self._hypers_at(path)
        if name not in values:
            raise NfoptError(f"{path!r} has no hyperparameter {name!r}. {suggest(name, values)}")
        return values[name]

    def _hypers_at(self, path: str) -> Mapping[str, Any]:
        return self._plan.find(path).hypers

    def get_opt_params(self, path: str, itr: Any) -> dict[str, Any]:
        """The hyperparameters of the parameter at `path`, at step `itr`, after `lr_scales`."""
        group = self._plan.find(path)
        if group.rule is None:
            return {}
        values = single.scale_rate(single.group_values(group, itr, {}), self._plan.scales.get(path))
        return {name: values[name] for name in names.in_use(group.rule, group.hypers)}

    @property
    def _hyperparameters(self) -> Mapping[str, Any]:
        """The top level's values as given. NFNets' training loop reads this."""
        return MappingProxyType(names.in_use(self._plan.rule, self._plan.top_values()))

    def __getattr__(self, name: str) -> Any:
        if "_stepper" in vars(self) and not name.startswith("_"):
            values = self._plan.top_values()
            if name in values:
                return values[name]
            if name == "betas" and "beta1" in values and "beta2" in values:
                return values["beta1"], values["beta2"]
        raise AttributeError(
            f"{type(self).__name__} has no attribute or top-level hyperparameter {name!r}."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if "_stepper" not in vars(self) or name.startswith("_") or hasattr(type(self), name):
            return super().__setattr__(name, value)
        rule = self._plan.rule
        fields = names.ours(rule, declared(rule), [name]) if rule else ()
        is_hyper = name in (*self._hyperparameters, *fields, "betas")
        if not is_hyper and not type(self).__module__.startswith("nfopt."):
            return super().__setattr__(name, value)  # A subclass's own attribute.
        with located(f"opt.{name} = {brief(value)}"):
            return self._stepper.set(name, value)

    def describe(self) -> str:
        """A table of the groups: rule, hyperparameters, paths, parameter count and state bytes."""
        return describe(self._layout)

    def to_config(self) -> dict[str, Any]:
        """A mapping from which `from_config` builds the same optimizer.

        It is plain data, ready for YAML or JSON, except for schedules and rules that have no
        registered name: those stay the Python objects they are.
        """
        return write_config(self._plan)

    def __repr__(self) -> str:
        if "_stepper" not in vars(self):
            return super().__repr__()
        groups = printable(", ".join(group.name for group in self._plan.groups))
        return f"<{type(self).__name__}: {len(self._plan.model.shapes)} arrays in groups {groups}>"
