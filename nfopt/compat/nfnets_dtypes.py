"""16-bit params in NFNets' optimizers, which JAX's promotion turns into float32 ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from nfopt.arrays.dtypes import maths_dtype, widen
from nfopt.arrays.sparse import values_of
from nfopt.engine.compiled import Inputs
from nfopt.errors import NfoptError, some
from nfopt.hypers import is_schedule
from nfopt.plan.group import Group, in_group
from nfopt.plan.params import ParamTree
from nfopt.plan.plan import Plan
from nfopt.rules.agc import SGD_AGC
from nfopt.rules.fromage import Fromage
from nfopt.rules.rmsprop import RMSProp
from nfopt.rules.sgd import SGD

_WITHOUT_COUNT = (SGD, SGD_AGC, RMSProp, Fromage)  # Adam's maths reads it, and it is float32 there.


def is_narrow(array: Any) -> bool:
    return jnp.result_type(array).itemsize == 2


def promoted_tree(tree: ParamTree) -> ParamTree:
    """The params as the first step leaves them, so that the states fit before that and after."""
    shapes = {
        p: x.update(dtype=maths_dtype(x)) if is_narrow(x) else x for p, x in tree.shapes.items()
    }
    return dataclasses.replace(tree, shapes=shapes, promotes=True)


def refuse_rounding(plan: Plan) -> None:
    for group in plan.active:
        if _has_rounding(plan, group):
            with in_group(group):
                raise NfoptError(
                    "rounding is for params that stay in 16 bits, and nfopt.nfnets promotes them "
                    "to float32. Remove it, or use the class of that name in nfopt itself."
                )


def promoted(plan: Plan, data: Inputs) -> Inputs:
    """`data`, with float32 params wherever NFNets' update would meet a float32 array."""
    wide = {}
    for path in filter(lambda path: is_narrow(data.params[path]), data.grads):
        group, param = plan.group_of[path], data.params[path]
        is_alike = jnp.result_type(values_of(data.grads[path])) == param.dtype
        has_array = any(is_schedule(x) or hasattr(x, "dtype") for x in group.hypers.values())
        if has_array or not is_alike or group.rule not in _WITHOUT_COUNT:
            wide[path] = widen(param)
    return data._replace(params={**data.params, **wide})


def may_expect_promotion(plan: Plan) -> list[str]:
    """The 16-bit params in groups of subtrees, as NFNets makes them, that have no `rounding`."""
    groups = (x for x in plan.active if "params" in x.selector and not _has_rounding(plan, x))
    return [path for group in groups for path in group.paths if is_narrow(plan.trained[path])]


def doubt(paths: list[str], grads: Mapping[str, Any]) -> str | None:
    """A warning, if any of those params has a wider gradient."""
    if found := [path for path in paths if path in grads and not is_narrow(values_of(grads[path]))]:
        return (
            f"The params at {some(found)} have 16 bits and float32 gradients. nfopt keeps them in "
            "16 bits, where NFNets' optimizers would promote them to float32. For that, write "
            "`from nfopt import nfnets as optim`. To keep 16 bits, give those groups "
            "rounding='compensated'."
        )
    return None


def _has_rounding(plan: Plan, group: Group) -> bool:
    given = {**(plan.top if group.inherits else {}), **group.own}
    return given.get("rounding") is not None and "rounding" not in group.hypers
