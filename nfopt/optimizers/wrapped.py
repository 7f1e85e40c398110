"""An optimizer inside wrappers, which is again an optimizer."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

from nfopt.arrays.trees import Flat, PyTree
from nfopt.engine import stack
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
        vars(self).update(_nfopt_engine=engine, _held=None, _inner_has_run=opt._plugged_in)

    def states(self) -> States:
        if self._held is None and self._inner_has_run:
            warnings.warn(
                "These states are fresh, though the wrapped optimizer holds those of a run. To "
                "carry them over, call opt.plugin(opt.adopt(params, inner.states())) first.",
                stacklevel=2,
            )
        return super().states()

    def sync_lookahead(self, params: PyTree, states: States) -> tuple[PyTree, States]:
        """Makes Lookahead's move now, and returns `(params, states)`. No count changes."""
        wrapper = self._plan.wrapper_with(lambda cls: cls is Lookahead)
        if wrapper is None:
            raise NfoptError("sync_lookahead needs a Lookahead, and this optimizer has none.")
        engine, tree = engine_of(self), Flat.of(params)
        inputs, arguments = engine.read(tree, states), engine.arguments(None, None)
        new, states = engine.run(stack.sync_now, [wrapper], inputs, arguments)
        return tree.rebuild(new), states
