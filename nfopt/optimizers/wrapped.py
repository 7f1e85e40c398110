"""An optimizer inside wrappers, which is again an optimizer."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp

from nfopt.arrays.trees import Flat, PyTree
from nfopt.engine import forms, stack
from nfopt.engine.adoption import Options, adopt_along
from nfopt.engine.compiled import CompiledStep
from nfopt.engine.packing import States
from nfopt.errors import NfoptError, located
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.holder import engine_of
from nfopt.plan.build import add_wrapper
from nfopt.wrappers.base import Wrapper
from nfopt.wrappers.lookahead import Lookahead


class Wrapped(Optimizer):
    """The base of the wrapper classes. It takes the inner optimizer's plan as it is now."""

    _wrapper: ClassVar[type[Wrapper]]
    _inner_run: States | None

    def __init__(self, opt: Optimizer, given: Mapping[str, Any], groups: Any = None) -> None:
        with located(self._wrapper.__name__):
            if not isinstance(opt, Optimizer):
                raise NfoptError(
                    "The first argument is the optimizer to wrap, such as nfopt.Adam(params, "
                    f"lr=1e-3); got a {type(opt).__name__}."
                )
            opt._require_plain_step("be wrapped")
            engine = CompiledStep(add_wrapper(opt._plan, self._wrapper, given, groups))
        engine_of(opt).wrapped = True
        run = opt._held if opt._plugged_in else vars(opt).get("_inner_run")
        vars(self).update(_nfopt_engine=engine, _held=None, _inner_run=run)

    def states(self) -> States:
        """The held states. At first, they go on from any that were plugged into the inner one."""
        if self._held is None and self._inner_run is not None:
            self.plugin(self._adopted(self._inner_run))
        return super().states()

    def plugin(self, states: States) -> None:
        super().plugin(states)
        vars(self).update(_inner_run=None)

    def _adopted(self, run: States) -> States:
        spec, plan, old = engine_of(self).spec, self._plan, forms.as_stored(run)
        held = spec.state_in(old, next(iter(plan.trained), ""))
        if wrapper := plan.wrapper_with(lambda x: x.has_eval_weights and x.buffers[0] not in held):
            raise NfoptError(
                f"The wrapped optimizer holds a run, and {wrapper.cls.__name__} needs the params "
                "to go on from it. First call opt.plugin(opt.adopt(params, inner.states()))."
            )
        places = plan.tree.shardings
        zeros = {p: jnp.zeros_like(x, device=places.get(p)) for p, x in plan.trained.items()}
        return adopt_along(spec, zeros, old, Options(reset=(), count=None))

    def sync_lookahead(self, params: PyTree, states: States) -> tuple[PyTree, States]:
        """Makes Lookahead's move now, and returns `(params, states)`. No count changes."""
        wrapper = self._plan.wrapper_with(lambda cls: cls is Lookahead)
        if wrapper is None:
            raise NfoptError("sync_lookahead needs a Lookahead, and this optimizer has none.")
        engine, tree = engine_of(self), Flat.of(params)
        inputs, arguments = engine.read(tree, states), engine.arguments(None, None)
        new, states = engine.run(stack.sync_now, [wrapper], inputs, arguments)
        return tree.rebuild(new), states
