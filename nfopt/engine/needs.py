"""How much of a parameter's layout its step depends on. A trace of the rule tells."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import maths_dtype
from nfopt.arrays.layouts import Layout, Shape
from nfopt.engine import group_rules
from nfopt.jaxprs.mixing import mixing
from nfopt.jaxprs.trace import Trace
from nfopt.modifiers.projection import is_by_unit
from nfopt.plan.group import Group, in_group
from nfopt.plan.plan import Plan
from nfopt.plan.readings import Need, essence


class Needs:
    """Those of a plan's trained parameters. It traces a rule once for each shape."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._known: dict[tuple[Group, Shape | None], Need] = {}

    def of(self, path: str) -> Need:
        group, shape = self.plan.group_of[path], self.plan.trained[path].shape
        if (layout := group.layouts.get(path)) and layout.is_matrix:
            shape = layout.layer_shape(shape)
        key = group, None if group.has_group_rule else shape
        if key not in self._known:
            with in_group(group, path):
                own = self._of_rule(group, self.plan.trained[path].update(shape=shape))
            by_layer = Need.STACK if group.modifiers.over_layers else Need.NOTHING
            by_unit = Need.ORDER if is_by_unit(group.modifiers.project) else Need.NOTHING
            self._known[key] = max(own, by_layer, by_unit)
        return self._known[key]

    def _of_rule(self, group: Group, param: jax.ShapeDtypeStruct) -> Need:
        if group.has_matrix_rule:
            return Need.MATRIX
        if group.has_group_rule:
            return self.of_group_rule(group, {})
        if group.cls.elementwise:
            return Need.NOTHING
        if group.cls.reads_path:  # It cannot be traced before its `__init__` has returned.
            return Need.ORDER
        param = param.update(dtype=maths_dtype(param))
        rule = group.make_rule(group.values(0, {}), param.dtype)
        t, buffers = jnp.ones((), param.dtype), jax.eval_shape(rule.init, param)
        return Need(mixing(Trace(rule.update, param, param, buffers, t), [param.shape]))

    def of_group_rule(self, group: Any, changed: Mapping[str, Shape]) -> Need:
        """That of a whole optax group, if some of its parameters had these shapes."""
        plan = self.plan
        shapes = {path: changed.get(path, plan.trained[path].shape) for path in group.paths}
        params = {
            p: jax.ShapeDtypeStruct(x, maths_dtype(plan.trained[p])) for p, x in shapes.items()
        }
        values, keys = group.values(0, {}), plan.tree.keys
        state = jax.eval_shape(lambda x: group_rules.init(plan, group, values, x), params)
        trace = Trace(lambda *x: group.rule(**values).update_all(*x, keys), params, params, state)
        return Need(mixing(trace, set(shapes.values())))

    def steps_alike(self, path: str, letters: str | None) -> bool:
        """Whether a parameter would step as it does now with that layout, or with none."""
        group, shape = self.plan.group_of[path], self.plan.tree.shapes[path].shape
        if group.rule is None or (letters is not None and len(letters) != len(shape)):
            return group.rule is None
        default = Layout.of_matrices(shape) if group.has_matrix_rule else None
        old = default if letters is None else Layout.of(letters, shape)
        new = group.layouts.get(path, default)
        if old == new or not self.of(path):
            return True
        if self.of(path) is Need.STACK:
            return essence(old, shape, Need.STACK) == essence(new, shape, Need.STACK)
        if is_by_unit(group.modifiers.project):
            old, new = (x or Layout.of("i*o", shape) for x in (old, new))
        if old and new:
            are_vectors = group.has_matrix_rule and not (old.is_matrix or new.is_matrix)
            is_by_element = are_vectors and not group.modifiers.over_layers
            return is_by_element or old.without_ones(shape) == new.without_ones(shape)
        rule = group.make_rule(group.values(0, {}), jnp.float32)
        return rule.ignores_layout(old or new, shape)
