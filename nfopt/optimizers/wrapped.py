"""An optimizer inside wrappers, which is again an optimizer."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

from nfopt.arrays.trees import Flat, PyTree
from nfopt.engine import wrapping
from nfopt.engine.layout import States
from nfopt.engine.stepper import Stepper
from nfopt.errors import NfoptError, located
from nfopt.optimizers.base import Optimizer
from nfopt.plan.build import add_layer
from nfopt.wrappers.base import Wrapper
from nfopt.wrappers.run import Run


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
            stepper = Stepper(add_layer(opt._plan, self._wrapper, given, groups))
        opt._stepper.wrapped = True
        vars(self).update(_stepper=stepper, _held=None, _inner_has_run=opt._plugged_in)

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
        layer = self._plan.layer("lookahead")
        if layer is None:
            raise NfoptError("sync_lookahead needs a Lookahead, and this optimizer has none.")
        tree = Flat.of(params)
        run = Run(self._checked(tree, states), {}, *self._layout.split(states))
        run = self._stepper.apply(wrapping.sync_lookahead, layer, run)
        return tree.rebuild(run.params), self._layout.join(run.entries, run.shared)
