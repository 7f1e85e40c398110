"""The optimizer that users hold: a plan, and the calls that run it."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from nfopt.arrays import boxes, offload
from nfopt.arrays.trees import RESERVED, Flat, PyTree
from nfopt.compat import nfnets_classes, nfnets_dtypes, nfnets_readings
from nfopt.compat.nfnets_states import upgrade_states
from nfopt.engine import forms, layout_checks, stack
from nfopt.engine.compiled import CompiledStep, Inputs
from nfopt.engine.describe import describe
from nfopt.engine.fresh import make_states
from nfopt.engine.packing import States
from nfopt.engine.state_shardings import param_shardings
from nfopt.errors import NfoptError, brief, located, printable, suggest
from nfopt.hypers import declared, scale_each, scale_rate
from nfopt.optimizers import adopting
from nfopt.optimizers.holder import Holder, checked_states, engine_of
from nfopt.plan.build import build_plan
from nfopt.plan.containers import opened, plain_argument, plain_settings
from nfopt.plan.export import write_config
from nfopt.plan.idle import idle_settings
from nfopt.plan.model import Model
from nfopt.plan.params import Groups, read_params
from nfopt.rules.base import Rule
from nfopt.wrappers.data import OBSERVED


class Optimizer(Holder):
    """The base of every optimizer.

    Args:
        params: A `Model`; a pytree of arrays or of their shapes; or a list of groups that each
            have a `"params"` subtree. Only shapes, dtypes and shardings are kept.
        defaults: The top level's hyperparameters and, unless the class has a rule, its `"opt"`.
        groups: Mappings that pick parameters and give them other settings, in a list or by name.
            The first that fits wins, and the rest take the top level.
        lr_scales: Factors on the learning rate, by glob. Those of all matching globs multiply. A
            list has a factor for each layer of a stack.
        replicated: Whether the params carry pmap's leading device axis. By default, true if
            they all look like what pmap returns over the local devices.
        layouts: What the parameters' axes mean, by glob, as in `{"layers/*": "si*o"}`: `s` indexes
            separate layers, `i` inputs and `o` outputs. The first glob that fits wins. They
            overrule the `Model`.
        tuned_on: The `Model` of a smaller version, for which the hyperparameters are meant. Each
            parameter's rate, eps and decay are then scaled to its width, by its rule's law.
    """

    _rule: ClassVar[type[Rule] | None] = None
    _nfopt_promotes: ClassVar[bool] = False

    def __init__(
        self,
        params: PyTree,
        defaults: Mapping[str, Any] | None = None,
        *,
        groups: Groups | None = None,
        lr_scales: Mapping[str, Any] | None = None,
        replicated: bool | None = None,
        layouts: Mapping[str, str | None] | None = None,
        tuned_on: Model | None = None,
    ) -> None:
        top = plain_settings(dict(opened(defaults) or {}))
        if rule := self.__nfopt_rule__(self, top):
            if "opt" in top:
                raise NfoptError(f"{type(self).__name__} takes no opt. Give it to a group.")
            top["opt"] = rule
        tree, specs = read_params(params, groups, replicated)
        tree = nfnets_dtypes.promoted_tree(tree) if self._nfopt_promotes else tree
        plan = build_plan(tree, top, specs, *map(plain_argument, (lr_scales, layouts, tuned_on)))
        layout_checks.check(plan)
        if self._nfopt_promotes:
            nfnets_dtypes.refuse_rounding(plan)
            nfnets_readings.check(plan)
        vars(self).update(_nfopt_engine=CompiledStep(plan), _held=None)
        for name in self._hyperparameters:
            vars(self).pop(name, None)
        for finding in idle_settings(plan):
            warnings.warn(finding, stacklevel=3)

    @classmethod
    def __nfopt_rule__(cls, instance: Any = None, given: Any = ()) -> type[Rule] | None:
        """The rule that this class stands for. The registry asks when the class is an `opt`."""
        if instance is None:
            cls._require_plain_step("be a group's opt")
        if nfnets_classes.has_own_maths(cls):
            return nfnets_classes.as_rule(cls, cls._rule, instance, given)
        return cls._rule

    @classmethod
    def _require_plain_step(cls, task: str) -> None:
        if cls.step is not Optimizer.step:
            raise NfoptError(
                f"{cls.__name__} overrides step, which would not be called, so it cannot {task}. "
                "Move that code into update_param, or into an nfopt.Rule."
            )

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _nfopt_engine=CompiledStep(self._plan))
        return twin

    # Pure functions of their arguments.

    def init(self, params: PyTree, *, shardings: States | None = None) -> States:
        """Fresh states. Works under `jax.eval_shape`, jit and pmap.

        Buffers are made in place: sharded like their parameters, or as `shardings` from
        `state_shardings` say.
        """
        if shardings is not None and not engine_of(self).spec.has_structure(shardings):
            raise NfoptError("shardings must be what this optimizer's state_shardings returned.")
        trained = self._plan.select("parameter", Flat.of(params))
        return make_states(engine_of(self).spec, trained, shardings)

    def state_shardings(
        self,
        params: PyTree = None,
        *,
        mesh: jax.sharding.Mesh | None = None,
        shard_over: Hashable = None,
    ) -> States:
        """The states' shardings on a mesh, for jit's `out_shardings`, for `init` and for restoring.

        A buffer is split along the axes that it shares with its parameter: all of them if it has
        its shape. SOAP's preconditioners are split over the same devices as their parameter.

        Args:
            params: The params, their shardings, or shapes in Flax's metadata boxes. By
                default, those seen at construction.
            mesh: By default, that of the params. Those that are not on it count as replicated.
            shard_over: A mesh axis, or a tuple of them, over which to split the buffers as well,
                each along its first dimension that divides evenly. The data axis gives ZeRO-1.
        """
        placed = param_shardings(self._plan, params, mesh)
        return engine_of(self).spec.shardings(placed, mesh, shard_over)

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
        engine, tree, wrappers = engine_of(self), Flat.of(params), self._plan.wrappers
        states = upgrade_states(engine.spec, states)
        inputs = self._in_dtypes(engine.read(tree, states, Flat.of(grads)))
        keywords = {} if weight is None else {"weight": weight}
        arguments = engine.arguments(itr, overrides, **keywords)
        stack.check_keywords(wrappers, keywords | ({} if grad_fn is None else {"grad_fn": grad_fn}))

        if grad_fn is not None:  # It is called out here, so that it may be any Python function.
            perturbs = [wrapper for wrapper in wrappers if wrapper.cls.perturbs]
            count_only = inputs._replace(states={RESERVED: {"count": states[RESERVED]["count"]}})
            nearby = engine.find_params(stack.find_nearby, perturbs, count_only, arguments)
            second = Flat.of(grad_fn(tree.rebuild(nearby)))
            with located("What grad_fn returned"):
                found = {"grad_fn": engine.plan.select("gradient", second)}
            arguments = arguments._replace(keywords={**arguments.keywords, **found})
        new, states = engine.run(stack.update, wrappers, inputs, arguments)
        return tree.rebuild(new), states

    def _in_dtypes(self, inputs: Inputs) -> Inputs:
        """With NFNets' promotion, if that was asked for. Warns once if it seems to be expected."""
        if self._plan.tree.promotes:
            return nfnets_dtypes.promoted(self._plan, inputs)
        if (paths := vars(self).get("_nfopt_doubts")) is None:
            paths = self._nfopt_doubts = nfnets_dtypes.may_expect_promotion(self._plan)
        if paths and (doubt := nfnets_dtypes.doubt(paths, inputs.grads)):
            self._nfopt_doubts = []
            warnings.warn(doubt, stacklevel=3)
        return inputs

    def adopt(
        self,
        params: PyTree,
        old_states: PyTree,
        *,
        reset: str | Sequence[str] | None = None,
        count: Any = None,
    ) -> States:
        """States for this optimizer from another's: after regrouping, unfreezing or a new head.

        A parameter keeps its buffers and count if they all still fit, and else starts afresh.
        The logger `nfopt` says at level INFO what was kept, made and dropped. If the old states
        carry pmap's or vmap's leading axis, so do the new ones, and each entry keeps its own.

        Args:
            params: The parameters as they are now.
            old_states: Those of an nfopt optimizer, of optax's SGD, Adam, AdamW, Adamax, LAMB or
                Lion, or PyTorch's nested like the params. If a part of theirs fits nowhere and a
                parameter lacks its state, that is an error.
            reset: Globs for parameters that start afresh though they fit, such as a new head. A
                moving average that is plainly another array's is an error, unless this is `[]`.
            count: The count of updates, which the schedules see: 0 starts them again. By default
                the old one, which is an error if a schedule has ended by then.
        """
        options = adopting.options(self._plan, reset, count)
        return adopting.adopted(engine_of(self).spec, params, old_states, options)

    def metrics(
        self, states: States, itr: Any = None, *, overrides: Mapping[str, Any] | None = None
    ) -> dict[str, jax.Array]:
        """Scalars for a logger, safe under jit.

        `lr/<group>` is the rate that `step` would use with these arguments. `SkipNonFinite` adds
        `skipped_steps`, `SkipSpikes` adds `skipped_spikes`, `Stats` adds the last update's norms,
        and a sketch with `track_error` adds `sketch_error/<path>/<buffer>`.
        """
        engine, states = engine_of(self), checked_states(self, boxes.unboxed(states))
        shared = forms.first_replica(offload.fetch(states[RESERVED]), states)
        itr, changes, _ = engine.arguments(shared["count"] if itr is None else itr, overrides)
        metrics = {}
        for group in self._plan.active:
            if (lr := group.values(itr, changes.get(group.name, {})).get("lr")) is not None:
                metrics[f"lr/{group.name}"] = jnp.asarray(lr, float)
        metrics.update(engine.spec.sketch_errors(states))
        for wrapper in self._plan.wrappers:
            metrics.update(wrapper.as_given().metrics(shared))
        if observer := self._plan.observer:
            metrics.update(observer.metrics(shared[OBSERVED]))
        return metrics

    def eval_params(self, params: PyTree, states: States) -> PyTree:
        """The weights to evaluate: the EMA, else Lookahead's slow weights, else `params`.

        Without those wrappers, a schedule-free group gives its averaged weights.
        """
        wrapper = self._plan.wrapper_with(lambda cls: cls.has_eval_weights)
        if not (wrapper or any(map(engine_of(self).spec.has_average, self._plan.active))):
            return params
        engine, tree, wrappers = engine_of(self), Flat.of(params), [wrapper] if wrapper else []
        inputs, arguments = engine.read(tree, boxes.unboxed(states)), engine.arguments(None, None)
        return tree.rebuild(
            engine.find_params(stack.find_eval_weights, wrappers, inputs, arguments)
        )

    # Hyperparameters.

    def get_hyper(self, path: str, name: str) -> Any:
        """One hyperparameter of the parameter at `path`, as it was given."""
        values = self._plan.group_of[self._plan.find(path)].settings
        if name not in values:
            raise NfoptError(f"{path!r} has no hyperparameter {name!r}. {suggest(name, values)}")
        return values[name]

    def get_opt_params(self, path: str, itr: Any) -> dict[str, Any]:
        """The hyperparameters of the parameter at `path`, at step `itr`, with all its factors."""
        path = self._plan.find(path)
        group = self._plan.group_of[path]
        if group.rule is None:
            return {}
        values = group.values(engine_of(self).arguments(itr, None).itr, {})
        values = scale_each(values, self._plan.factors.get(path, {}))
        return scale_rate(values, self._plan.scales.get(path))

    @property
    def _hyperparameters(self) -> Mapping[str, Any]:
        """The top level's values as given. NFNets' training loop reads this."""
        return MappingProxyType(self._plan.top_values())

    def __getattr__(self, name: str) -> Any:
        if "_nfopt_engine" in vars(self) and not name.startswith("_"):
            values = self._plan.top_values()
            if name in values:
                return values[name]
            if name == "betas" and "beta1" in values and "beta2" in values:
                return values["beta1"], values["beta2"]
        raise AttributeError(
            f"{type(self).__name__} has no attribute or top-level hyperparameter {name!r}."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if "_nfopt_engine" not in vars(self) or name.startswith("_") or hasattr(type(self), name):
            return super().__setattr__(name, value)
        fields = declared(self._plan.rule) if self._plan.rule else ()
        is_hyper = name in (*self._hyperparameters, *fields, "betas")
        if not is_hyper and not type(self).__module__.startswith("nfopt."):
            return super().__setattr__(name, value)  # A subclass's own attribute.
        with located(f"opt.{name} = {brief(value)}"):
            if self._nfopt_promotes:
                nfnets_readings.check_flags({**self._hyperparameters, name: value})
            return engine_of(self).set(name, value)

    def describe(self) -> str:
        """A table of the groups: rule, hyperparameters, paths, parameter count and state bytes.

        If the params are sharded, it has the bytes for each device too. With a `Model` or any
        layout, another gives each parameter's role, layout and source, and what its rule sees.
        """
        return describe(engine_of(self).spec)

    def to_config(self) -> dict[str, Any]:
        """A mapping from which `from_config` builds the same optimizer.

        It is plain data, ready for YAML or JSON, except for schedules and rules that have no
        registered name: those stay the Python objects they are.
        """
        return write_config(self._plan)

    def __repr__(self) -> str:
        if "_nfopt_engine" not in vars(self):
            return super().__repr__()
        groups = printable(", ".join(group.name for group in self._plan.groups))
        return f"<{type(self).__name__}: {len(self._plan.tree.shapes)} arrays in groups {groups}>"
