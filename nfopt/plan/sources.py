"""Each parameter's reading, from the first source that has one; and which a group follows."""

import dataclasses
from collections.abc import Mapping

from nfopt.arrays.layouts import Layout, Shape, is_vector
from nfopt.errors import NfoptError
from nfopt.plan.group import Group, in_group
from nfopt.plan.inference import infer
from nfopt.plan.params import ParamTree
from nfopt.plan.readings import Need, Reading, is_unusual
from nfopt.plan.roles import Verdict


def read_all(tree: ParamTree, given: Mapping[str, Layout | None]) -> dict[str, Reading]:
    """From `layouts`, the `Model`, the tree or Haiku's order. NFNets' classes go by the shape."""
    inferred, readings = {} if tree.promotes else infer(tree), {}
    for path, param in tree.shapes.items():
        reading = inferred.get(path) or Reading(None, "shape", is_vector(param.shape, None))
        verdict = tree.verdicts.get(path)
        if path in given:
            reading = Reading(given[path], "layouts", is_vector(param.shape, given[path]))
        elif verdict and not _knows_better(reading, verdict):
            reading = _from_model(verdict, param.shape)
        if verdict and not reading.doubt:
            is_gain = reading.is_vector and (verdict.letters is None or reading.source == "tree")
            reading = reading._replace(role="vector" if is_gain else verdict.role)
        readings[path] = reading
    return readings


def _knows_better(inferred: Reading, verdict: Verdict) -> bool:
    """Experts that all take one input look like one wide layer, and only their biases tell."""
    if inferred.source != "tree" or inferred.doubt or inferred.layout is None:
        return False
    if verdict.letters is None:
        return True
    pairs = zip(inferred.layout.letters, verdict.letters, strict=True)
    return {ours for ours, theirs in pairs if ours != theirs} == {
        "s"
    } and "s" not in verdict.letters


def _from_model(verdict: Verdict, shape: Shape) -> Reading:
    if verdict.letters is None:
        guess = Layout.of(verdict.guess or "i*o", shape)
        is_sure = verdict.doubt.startswith("its uses")  # Only a matrix's can disagree.
        return Reading(
            guess, "model", False if is_sure else None, None, Need.NOTHING, verdict.doubt
        )
    layout = Layout.of(verdict.letters, shape)
    return Reading(layout, "model", not layout.is_matrix)


def with_layouts(group: Group, tree: ParamTree) -> Group:
    """The group, with the layouts that its rule is shown."""
    layouts = {
        path: x.layout
        for path, x in group.readings.items()
        if x.layout and (x.source == "layouts" or _follows(group, x, tree.shapes[path].shape))
    }
    group = dataclasses.replace(group, layouts=layouts)
    for path, layout in layouts.items() if group.rule else ():
        with in_group(group, path):
            if group.sketch:
                group.require_rows(path, "a sketch")
            if name := group.own_layout:
                raise NfoptError(
                    f"It has both {name} and the layout {layout.letters!r}, which each say what "
                    f"its axes mean. Remove {name}."
                )
    return group


def _follows(group: Group, reading: Reading, shape: Shape) -> bool:
    """Where no layout was given, a rule keeps its own reading of weights in the usual order."""
    rule = group.rule
    if reading.suffices is Need.NOTHING or group.own_layout:
        return False
    if reading.is_inferred and rule and rule.reads_path:  # a subclass in NFNets' style
        return False
    is_sure = reading.source == "model" and not group.has_group_rule
    return is_sure or group.has_matrix_rule or is_unusual(reading.layout, shape)
