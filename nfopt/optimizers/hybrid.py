"""The optimizer that has no rule of its own."""

from collections.abc import Mapping
from typing import Any

from nfopt.arrays.trees import PyTree
from nfopt.optimizers.base import Optimizer
from nfopt.plan.model import Model
from nfopt.plan.params import Groups


class Hybrid(Optimizer):
    """An optimizer in which every group names its own `opt`, and inherits nothing.

    Examples:
        >>> import jax.numpy as jnp, nfopt
        >>> body, head = {"body": jnp.ones(3)}, {"head": jnp.ones(2)}
        >>> opt = nfopt.Hybrid([{"params": body, "opt": nfopt.SGD, "lr": 0.1},
        ...                     {"params": head, "opt": nfopt.Adam, "lr": 1e-3}])
        >>> sorted(opt.states()["head"])
        ['exp_avg', 'exp_avg_sq', 'step']

    Args:
        param_groups: Groups that each have a `"params"` subtree; or all the params, with `groups`.
        groups, lr_scales, replicated, layouts, tuned_on: As for `Optimizer`.
    """

    def __init__(
        self,
        param_groups: PyTree,
        *,
        groups: Groups | None = None,
        lr_scales: Mapping[str, Any] | None = None,
        replicated: bool | None = None,
        layouts: Mapping[str, str | None] | None = None,
        tuned_on: Model | None = None,
    ) -> None:
        by_path: Any = {"lr_scales": lr_scales, "layouts": layouts, "tuned_on": tuned_on}
        super().__init__(param_groups, groups=groups, replicated=replicated, **by_path)
