"""SAM over SGD, with the arguments of the PyTorch class of that name."""

from collections.abc import Mapping
from typing import Any

from nfopt.arrays.trees import PyTree
from nfopt.optimizers.classes import SAM, SGD
from nfopt.plan.containers import plain_argument, plain_groups
from nfopt.plan.model import Model
from nfopt.plan.params import Groups, group_name, is_group_list


class SAMSGD(SAM):
    """`SAM` over `SGD`. A momentum of 0 keeps no buffer, and a group may have its own `rho`."""

    def __init__(
        self,
        params: PyTree,
        lr: Any,
        momentum: Any = 0,
        dampening: Any = 0,
        weight_decay: Any = 0,
        nesterov: bool = False,
        rho: Any = 0.05,
        *,
        sketch: Any = None,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Groups | None = None,
        lr_scales: Mapping[str, Any] | None = None,
        replicated: bool | None = None,
        layouts: Mapping[str, str | None] | None = None,
        tuned_on: Model | None = None,
        cautious: bool | None = None,
        cautious_decay: bool | None = None,
        hyperball: bool | None = None,
        weight_decay_rate: Any = None,
        project: Any = None,
    ) -> None:
        rhos: dict[str, dict[str, Any]] = {}

        def for_sgd(index: int, group: Any) -> Any:
            if not isinstance(group, Mapping):
                return group
            if "rho" in group:
                rhos[group_name(group, index)] = {"rho": group["rho"]}
            return {k: _or_off(x) if k == "momentum" else x for k, x in group.items() if k != "rho"}

        params, groups = plain_argument(params), plain_groups(groups)
        if is_group_list(params):
            params = [for_sgd(index, group) for index, group in enumerate(params)]
        elif isinstance(groups, list):
            groups = type(groups)(for_sgd(index, group) for index, group in enumerate(groups))
        storage = {"sketch": sketch, "state_dtype": state_dtype, "rounding": rounding}
        storage.update(cautious=cautious, cautious_decay=cautious_decay, hyperball=hyperball)
        storage.update(weight_decay_rate=weight_decay_rate, project=project)
        storage.update(tuned_on=tuned_on)
        options = {name: value for name, value in storage.items() if value is not None}
        options.update(groups=groups, lr_scales=lr_scales, replicated=replicated, layouts=layouts)
        sgd = SGD(params, lr, weight_decay, _or_off(momentum), dampening, nesterov, **options)
        super().__init__(sgd, rho, groups=rhos)


def _or_off(momentum: Any) -> Any:
    return None if isinstance(momentum, int | float) and momentum == 0 else momentum
