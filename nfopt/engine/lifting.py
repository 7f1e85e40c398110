"""Giving back the axis that pmap takes off, so that XLA can update in place.

pmap removes a leading axis of length 1 from each argument, and adds one to each result. XLA then
no longer sees that a new buffer is a result, so it computes the buffer again for each reader, from
a copy of the old one. With the axis put back around the update, the reshapes cancel.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax

from nfopt.arrays.sparse import is_sparse
from nfopt.engine import joint
from nfopt.plan.parts import Plan
from nfopt.wrappers.run import Entry, Run


def is_from_pmap(array: Any) -> bool:
    """Whether pmap has just taken the axis off. JAX does not promise to tell; if it stops, the
    step is as right as before, but copies."""
    equation = getattr(array, "parent", None) if isinstance(array, jax.core.Tracer) else None
    return getattr(equation, "primitive", None) is jax.lax.squeeze_p


def on_lifted(plan: Plan, function: Callable[[Run], Run], run: Run) -> Run:
    """`function(run)`, with the axis on the arrays of each parameter that has a dense update."""
    paths = {
        path
        for path, grad in run.grads.items()
        if not (is_sparse(grad) or is_sparse(run.nearby_grads.get(path)))
        and not (joint.is_joint(plan.group_of[path]) or run.entries[path]["step"].ndim)
    }
    new = function(_mapped(lambda x: x[None], run, paths, plan.counters))
    return _mapped(lambda x: x[0], new.without_gradients(), paths, plan.counters)


def _mapped(change: Any, run: Run, paths: Collection[str], scalars: Collection[str]) -> Run:
    def arrays(by_path: dict[str, Any]) -> dict[str, Any]:
        return {path: change(x) if path in paths else x for path, x in by_path.items()}

    def entry(own: Entry) -> Entry:
        return {n: x if n in scalars else jax.tree.map(change, x) for n, x in own.items()}

    entries = {path: entry(x) if path in paths else x for path, x in run.entries.items()}
    params, grads, nearby_grads = map(arrays, (run.params, run.grads, run.nearby_grads))
    return run.replace(params=params, grads=grads, entries=entries, nearby_grads=nearby_grads)
