"""The rule of an optax group, for a few of its parameters at a time, or for slices of them."""

from collections.abc import Mapping
from typing import Any

import jax

from nfopt.arrays.dtypes import maths_dtype
from nfopt.arrays.slices import WHOLE, Slices
from nfopt.engine import group_rules
from nfopt.errors import NfoptError
from nfopt.hypers import Hypers
from nfopt.jaxprs.axes import ELEMENTWISE
from nfopt.jaxprs.slicing import Sliced, whole_type
from nfopt.plan.group import Group, in_group
from nfopt.plan.plan import Plan
from nfopt.wrappers.data import StepData


class SlicedGroup:
    """It is traced once on the whole group, so masks and the like see the tree as it is."""

    def __init__(self, plan: Plan, group: Group, values: Hypers, data: StepData) -> None:
        self.group, self.key = group, group_rules.shared_key(group)
        counts = {path: data.param_states[path]["step"] for path in group.paths}
        self._common = counts, data.shared[self.key], data.gate

        def find(common: Any, arrays: Any) -> Any:
            (counts, shared, gate), (params, states, grads) = common, _by_field(arrays)
            states = {path: state | {"step": counts[path]} for path, state in states.items()}
            given = StepData(params, states, {self.key: shared}, gate=gate)
            deltas, new = group_rules.find_deltas(plan, group, values, grads, given)
            return {p: (x, new.param_states[p]) for p, x in deltas.items()}, new.shared[self.key]

        arrays = {p: (data.params[p], data.param_states[p]) for p in group.paths}
        common, arrays = jax.tree.map(whole_type, (self._common, arrays))
        arrays = {p: (x, own, x.update(dtype=maths_dtype(x))) for p, (x, own) in arrays.items()}
        self._sliced = Sliced(find, common, arrays)

    def require_elementwise(self) -> None:
        graph, arrays = self._sliced.graph, jax.tree.leaves(self._sliced.arguments[1])
        elements = graph.made_from(x for x in arrays if x.shape)
        for node in graph.nodes:
            if node.name not in ELEMENTWISE and not elements.isdisjoint(node.inputs):
                with in_group(self.group):
                    raise NfoptError(
                        f"{self.group.cls.__name__} does not work element by element: it has a "
                        f"{node.name}. So it needs its whole gradient at once, which "
                        "update_in_backward never has. Use nfopt's own rule or wrapper for that."
                    )

    def with_deltas(self, piece: StepData, slices: Mapping[str, Slices]) -> StepData:
        """The piece after the rule has run, with its deltas in place of the group's gradients."""
        paths = [path for path in piece.grads if path in self.group.paths]
        if not paths:
            return piece
        (common, arrays), (results, shared) = self._sliced.arguments, self._sliced.results
        given = (
            (common, [arrays[p] for p in paths]),
            (_whole(common), [(*slices[p], slices[p].param) for p in paths]),
            (
                self._common,
                [(piece.params[p], piece.param_states[p], piece.grads[p]) for p in paths],
            ),
        )
        wanted = {path: results[path] for path in paths}, shared
        of = {path: tuple(slices[path]) for path in paths}, _whole(shared)
        made, shared = self._sliced(given, wanted, of)
        piece = piece.with_buffers({path: state for path, (_, state) in made.items()})
        deltas = {path: delta for path, (delta, _) in made.items()}
        return piece.replace(grads=piece.grads | deltas).with_shared(**{self.key: shared})


def _by_field(arrays: Mapping[str, tuple[Any, ...]]) -> list[dict[str, Any]]:
    return [{path: own[i] for path, own in arrays.items()} for i in range(3)]


def _whole(tree: Any) -> Any:
    return jax.tree.map(lambda _: WHOLE, tree)
