"""What an optimizer remembers of the params, and its checks on those that come later."""

import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays import boxes, devices
from nfopt.arrays.sparse import check_sparse, is_sparse, narrowed, values_of
from nfopt.arrays.trees import RESERVED, Flat, Keys, PyTree, is_array, is_trainable, key_name
from nfopt.errors import NfoptError, brief, located, nearest, some
from nfopt.plan import equinox
from nfopt.plan.containers import UnorderedGroups, plain_argument, plain_groups
from nfopt.plan.model import Model, verdicts_of
from nfopt.plan.roles import Verdict

Groups = Sequence[Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]  # in a list, or by name


@dataclass(frozen=True, eq=False)
class ParamTree:
    """The params' shapes, dtypes and shardings by path. It holds no array."""

    shapes: dict[str, jax.ShapeDtypeStruct]  # per device
    keys: dict[str, Keys]
    shardings: dict[str, jax.sharding.Sharding]  # of the parameters that were placed on purpose
    others: frozenset[str]  # the paths of leaves that pass through
    replicas: jax.sharding.Mesh | None  # the devices along the leading axis, if there is one
    floats: tuple[str, ...] = ()  # the paths of Python floats, which look like parameters
    unboxed: Mapping[str, str] = field(default_factory=dict)  # paths without a box's suffix
    specs: Mapping[str, Any] = field(default_factory=dict)  # the shardings that boxes ask for
    state_specs: Mapping[str, Any] = field(default_factory=dict)  # and those for buffers alone
    promotes: bool = False  # whether a step makes 16-bit params float32, as in `nfopt.nfnets`
    typed: Mapping[str, str] = field(default_factory=dict)  # the layouts that Equinox's types tell
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)  # a `Model`'s

    @functools.cached_property
    def whole_paths(self) -> dict[str, str]:
        """Each parameter's path, by that path with or without its box's suffix."""
        return {short: x for x, short in self.unboxed.items()} | {x: x for x in self.shapes}


def group_name(group: Mapping[str, Any], index: int) -> Any:
    return group.get("name", f"group_{index}")


def read_params(
    params: PyTree, groups: Any, replicated: bool | None
) -> tuple[ParamTree, list[dict[str, Any]]]:
    """The tree and its groups, in which each `params` subtree has become a tuple of paths."""
    verdicts = verdicts_of(params) if isinstance(params, Model) else {}
    params = params.params if isinstance(params, Model) else params
    groups, params = [] if groups is None else plain_groups(groups), plain_argument(params)
    if not isinstance(groups, list | tuple) or not all(isinstance(g, Mapping) for g in groups):
        raise NfoptError(
            "groups must be a list of mappings, or a mapping from names to them, got "
            f"{brief(groups)}.",
            keys=("groups",),
        )
    as_groups = is_group_list(params)
    if as_groups and groups:
        raise NfoptError("The params are already a list of groups. Put every group in that list.")
    specs = UnorderedGroups() if isinstance(groups, UnorderedGroups) else []
    specs += map(dict, params if as_groups else groups)

    trees = [spec["params"] for spec in specs] if as_groups else [params]
    subtrees = {i: Flat.of(spec["params"]) for i, spec in enumerate(specs) if "params" in spec}
    owner: dict[str, str] = {}
    for index, subtree in subtrees.items():
        name = group_name(specs[index], index)
        paths = tuple(path for path, leaf in subtree.leaves.items() if is_trainable(leaf))
        for path in paths:
            if path in owner:
                raise NfoptError(
                    f"Parameter {path!r} is in two subtrees: those of groups {owner[path]!r} and "
                    f"{name!r}. Remove it from one."
                )
            owner[path] = name
        specs[index]["params"] = paths
    read = _read(list(subtrees.values()) if as_groups else [Flat.of(params)], replicated)
    floats = tuple(path for tree in trees for path in _python_floats(tree))
    unboxed = {path: short for tree in trees for path, short in boxes.unboxed_paths(tree).items()}
    asked = {path: spec for tree in trees for path, spec in boxes.specs(tree).items()}
    apart = {path: spec for tree in trees for path, spec in boxes.state_specs(tree).items()}
    typed = {path: x for tree in trees for path, x in equinox.layer_layouts(tree).items()}
    if any(x.letters and len(x.letters) != read.shapes[p].ndim for p, x in verdicts.items()):
        raise NfoptError(
            "replicated says otherwise of the params' device axis than read_model found. Read the "
            "model from params without that axis, and leave replicated out."
        )
    read = dataclasses.replace(read, floats=floats, unboxed=unboxed, specs=asked)
    return dataclasses.replace(read, state_specs=apart, typed=typed, verdicts=verdicts), specs


def _python_floats(tree: PyTree) -> Iterator[str]:
    """Not those in an Equinox module, where a float is a setting, such as a dropout rate."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    for keys, leaf in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, module)):
        if type(leaf) in (float, complex):
            yield "/".join(map(key_name, keys))


def is_group_list(params: PyTree) -> bool:
    if not isinstance(params, list) or not all(isinstance(item, Mapping) for item in params):
        return False
    lacking = [i for i, item in enumerate(params) if "params" not in item]
    if len(lacking) == len(params):
        return False
    for i in lacking:
        if not any(map(is_array, jax.tree.leaves(params[i]))):
            raise NfoptError(
                f"Item {i} of the list of groups has no 'params'. Add them, or pass all the "
                "params first and the groups as groups=[...]."
            )
    return not lacking


def _read(trees: Sequence[Flat], replicated: bool | None) -> ParamTree:
    arrays, keys, others = {}, {}, set()
    for tree in trees:
        for leaf_keys, (path, leaf) in zip(tree.keys, tree.leaves.items(), strict=True):
            if leaf_keys[:1] == (RESERVED,):
                raise NfoptError(f"The top-level key {RESERVED!r} is reserved. Rename it.")
            if is_trainable(leaf):
                arrays[path], keys[path] = leaf, leaf_keys
            else:
                others.add(path)
    if not arrays:
        raise NfoptError(
            "The params hold no floating-point array to train. Python numbers and integer "
            "arrays pass through: use jnp.asarray(x, float) for a parameter."
        )
    replicas = devices.replicas_of(arrays, replicated)
    shapes = {
        path: jax.ShapeDtypeStruct(
            leaf.shape[bool(replicas) :], jax.dtypes.canonicalize_dtype(leaf.dtype)
        )
        for path, leaf in arrays.items()
    }
    placed = {} if replicas else {path: devices.sharding_of(leaf) for path, leaf in arrays.items()}
    shardings = {path: sharding for path, sharding in placed.items() if sharding is not None}
    return ParamTree(shapes, keys, shardings, frozenset(others - set(arrays)), replicas)


def select(
    what: str, tree: Flat, built: ParamTree, trained: Mapping[str, Any], lead: tuple[int, ...]
) -> dict[str, Any]:
    """The leaves of a "parameter" or "gradient" tree at the trained paths, checked.

    A gradient that is `None`, itself or with its whole subtree, is left out.
    """
    leaves, chosen = tree.leaves, {}
    if isinstance(leaves.get(""), Model):
        raise NfoptError(
            "A Model goes in place of the params when an optimizer is built. Here, pass the params."
        )
    for path, expected in trained.items():
        leaf = leaves.get(path)
        if leaf is None:
            if what == "gradient" and _is_none(built.keys[path], leaves):
                continue
            absent = [other for other in trained if leaves.get(other) is None]
            strays = [other for other in leaves if other not in built.shapes]
            raise NfoptError(
                f"The {what} at {path!r} is missing ({len(absent)} of {len(trained)} are). Pass a "
                "tree like the params that the optimizer was built with."
                + (f" {nearest(path, strays)}" if strays else "")
            )
        chosen[path] = leaf
        if what == "gradient" and is_sparse(leaf):
            with located(f"The SparseGrad at {path!r}"):
                check_sparse(leaf, expected.shape)
            chosen[path] = narrowed(leaf)
            continue
        if jnp.shape(leaf) != (shape := lead + expected.shape):
            raise NfoptError(shape_message(f"{what} at {path!r}", jnp.shape(leaf), shape))
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            raise NfoptError(
                f"The {what} at {path!r} has dtype {jnp.result_type(leaf)}; it must be a real "
                "floating-point array."
            )
    if what == "gradient" and (lost := [p for p in built.floats if is_trainable(leaves.get(p))]):
        raise NfoptError(
            f"The param at {some(lost)} is a Python number, which cannot be trained, and it has a "
            "gradient. Build the optimizer with jnp.asarray(x) there, or keep it out of the params."
        )
    if len(chosen) < len(leaves):
        known = built.shapes.keys() | built.others
        if extra := [
            path for path in leaves if path not in known and is_trainable(values_of(leaves[path]))
        ]:
            raise NfoptError(
                f"Extra {what} at {some(extra)}: the optimizer was not built with it. Build one "
                "for the new params, and carry the states over with adopt."
            )
    return chosen


def _is_none(keys: Keys, leaves: Mapping[str, Any]) -> bool:
    return any(leaves.get("/".join(keys[:n]), 0) is None for n in range(len(keys) + 1))


def shape_message(what: str, got: tuple[int, ...], expected: tuple[int, ...]) -> str:
    """Says that a shape is wrong, and whether it looks like a matter of the device axis."""
    message = f"The {what} has shape {got}, but the optimizer expects {expected}."
    if got and got[1:] == expected:
        return (
            f"{message} That looks like a stray device axis: call this inside pmap, or remove "
            "the axis with nfopt.gather."
        )
    if expected and expected[1:] == got:
        return (
            f"{message} That looks like a missing device axis: if the optimizer was built from "
            "params that carry one, pass replicated=True."
        )
    return f"{message} If the model has changed, build a new optimizer and use adopt."
