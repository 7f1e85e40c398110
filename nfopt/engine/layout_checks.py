"""Finding where a rule would misread a parameter's axes, when an optimizer is built."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays.dtypes import maths_dtype
from nfopt.arrays.layouts import Layout, is_vector
from nfopt.engine import group_rules
from nfopt.errors import NfoptError, shortened, some
from nfopt.jaxprs.mixing import Mixing, mixing
from nfopt.jaxprs.trace import Trace
from nfopt.plan import selectors
from nfopt.plan.group import Group, in_group
from nfopt.plan.plan import Plan

_LAYER_STACK = "__layer_stack_"  # how the names of Haiku's unnamed stacks start
_BY_PATH = {"params", "match", "regex", "where", "kind"}  # the selectors that are meant exactly


def check_group_rules(plan: Plan) -> None:
    """Raises if an optax group has a layout that should change its step, and cannot."""
    for group in filter(lambda group: group.has_group_rule, plan.active):
        shapes = {path: plan.trained[path].shape for path in group.paths}
        changed = {p: x for p, x in group.layouts.items() if not x.is_as_stored(shapes[p])}
        if not changed:
            continue
        layers = {path: layout.layer_shape(shapes[path]) for path, layout in changed.items()}
        level = max(_group_mixing(plan, group, x) for x in (shapes, shapes | layers))
        stacks = [path for path, layout in changed.items() if layout.axes("s")]
        if paths := {Mixing.WHOLE_ARRAYS: stacks, Mixing.ALONG_AXES: list(changed)}.get(level):
            with in_group(group, paths[0]):
                raise NfoptError(
                    f"{getattr(group.rule, '__name__', '')} cannot follow the layout "
                    f"{changed[paths[0]].letters!r}: it mixes an array's elements, and optax sees "
                    "arrays as they are stored. Use one of nfopt's rules here. Or, to accept that, "
                    "give these paths the layout null."
                )


def _group_mixing(plan: Plan, group: Any, shapes: Mapping[str, tuple[int, ...]]) -> Mixing:
    params = {p: jax.ShapeDtypeStruct(x, maths_dtype(plan.trained[p])) for p, x in shapes.items()}
    values, keys = group.values(0, {}), plan.model.keys
    state = jax.eval_shape(lambda x: group_rules.init(plan, group, values, x), params)
    trace = Trace(lambda *x: group.rule(**values).update_all(*x, keys), params, params, state)
    return mixing(trace, set(shapes.values()))


def _mixes_layers(plan: Plan, group: Group, path: str) -> bool:
    """Whether the rule would treat this parameter otherwise than it would its layers."""
    if group.has_group_rule:
        return _group_mixing(plan, group, {x: plan.trained[x].shape for x in group.paths}) > 0
    if group.modifiers.over_layers or group.has_matrix_rule:
        return True
    # A subclass in NFNets' style cannot be traced before its `__init__` has returned.
    if group.cls.elementwise or group.cls.reads_path:
        return False
    param = plan.trained[path].update(dtype=maths_dtype(plan.trained[path]))
    rule = group.make_rule(group.values(0, {}), param.dtype)
    t, buffers = jnp.ones((), param.dtype), jax.eval_shape(rule.init, param)
    return mixing(Trace(rule.update, param, param, buffers, t), [param.shape]) > 0


def doubts(plan: Plan) -> str:
    """A warning for all the guesses about axes that are doubtful, or nothing."""
    found: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    settled = set()
    for path, *doubt in (*_in_layer_stacks(plan), *_of_rank_3(plan), *_left_out_vectors(plan)):
        if path not in settled:
            found[doubt[0], doubt[1]].append(path)
        settled.add(path)
    sentences = (
        f"{problem.format(some(paths, 2))} {fix.replace('PATH', selectors.exact_glob(paths[0]))}"
        for (problem, fix), paths in found.items()
    )
    return shortened(" ".join(sentences))


def is_as_guessed(plan: Plan, path: str, layout: Layout) -> bool:
    """Whether the rule is known to make the same step without this layout."""
    group, shape = plan.group_of[path], plan.trained[path].shape
    if group.has_matrix_rule and (guess := Layout.of_matrices(shape)).is_matrix:
        return layout == guess
    return layout.is_as_stored(shape)


def _is_guessed(plan: Plan, path: str) -> bool:
    given = (plan.group_of[path].hypers.get(name) for name in ("stack_axes", "unit_axis"))
    return path not in plan.layouts and all(value is None for value in given)


def _in_layer_stacks(plan: Plan) -> Iterator[tuple[str, str, str]]:
    paths = [path for path in plan.trained if _LAYER_STACK in path and _is_guessed(plan, path)]
    if not paths:
        return
    largest = {plan.group_of[x]: x for x in sorted(paths, key=lambda x: plan.trained[x].size)}
    mixes = {group: _mixes_layers(plan, group, path) for group, path in largest.items()}
    # A stack's vectors have rank 2, so a selector takes them for matrices.
    missed = {
        x for x, group in _passed_over(plan, "kind", "max_ndim") if "max_ndim" not in group.selector
    }
    missed |= {x for x in paths if plan.group_of[x].selector.get("kind") == "matrix"}
    missed = {path for path in missed & set(paths) if plan.trained[path].ndim == 2}
    for path in (x for x in paths if mixes[plan.group_of[x]] or x in missed):
        end = path.find("/", path.rindex(_LAYER_STACK))
        glob = selectors.exact_glob(path) if end < 0 else selectors.exact_glob(path[:end]) + "/*"
        fix = f'Add layouts: {{"{glob}": {"s" * path.count(_LAYER_STACK)}i*o}}.'
        if plan.group_of[path].has_group_rule and mixes[plan.group_of[path]]:
            fix += " As optax cannot follow it, use one of nfopt's rules; or give null to go on."
        yield path, "The layers of {} are in an hk.layer_stack, and are taken for one weight.", fix


def _passed_over(plan: Plan, *keys: str) -> Iterator[tuple[str, Group]]:
    """The paths that a group for vectors would have had but for their shape, and their groups."""
    for index, group in enumerate(plan.groups):
        if any(group.selector.get(key) in (1, "vector") for key in keys):
            rest = {key: x for key, x in group.selector.items() if key not in keys}
            for path in selectors.pick(rest, plan.model, plan.layouts):
                if plan.group_of[path] in plan.groups[index + 1 :]:
                    yield path, plan.group_of[path]


def _of_rank_3(plan: Plan) -> Iterator[tuple[str, str, str]]:
    for path, param in plan.trained.items():
        layout, is_for_matrices = plan.leaves[path].layout, plan.group_of[path].has_matrix_rule
        is_matrix = is_for_matrices and layout is not None and layout.is_matrix
        if param.ndim == 3 and _is_guessed(plan, path) and is_matrix:
            name = plan.group_of[path].cls.__name__
            fix = 'If it is one, add layouts: {"PATH": sio}. Attention kernels are ioo and iio.'
            yield path, f"{name} takes {{}}, of rank 3, for a stack of matrices.", fix


def _left_out_vectors(plan: Plan) -> Iterator[tuple[str, str, str]]:
    for path, group in _passed_over(plan, "max_ndim"):
        param, is_meant = (
            plan.model.shapes[path],
            not group.rule or group.selector.keys() & _BY_PATH,
        )
        if param.size and not is_meant and is_vector(param.shape, plan.layouts.get(path)):
            fix = "Write kind: vector in its place. To keep a weight out, give it the layout io."
            yield path, "max_ndim: 1 leaves out the vectors {}, which have more axes.", fix
