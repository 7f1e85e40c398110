from collections.abc import Mapping, Sequence
from typing import Literal

import jax.numpy as jnp

from nfopt.backend.measuring import one_after
from nfopt.wrappers.base import Inner, StepContext, Wrapper, register
from nfopt.wrappers.data import GRAD_NORM, Numbers, Observed, StepData
from nfopt.wrappers.norms import scaled, with_squares
from nfopt.wrappers.stats.table import Entry, Table, note


@register
class Stats(Wrapper):
    """Measures each update, and adds its norms to `metrics`.

    They are `grad_norm` (before clipping), `update_norm` and `param_norm` (after the update), for
    the whole tree and as `grad_norm/<group>` and so on; `update_ratio/<group>`; `clip_factor` with
    `ClipGlobalNorm`; and `clipped_units/<group>` with AGC. It changes no step, and means the same
    wherever it is in a stack. Checkpoints leave its numbers out.

    Examples:
        >>> import nfopt, jax.numpy as jnp
        >>> opt = nfopt.Stats(nfopt.SGD(p := jnp.zeros(2), lr=0.5))
        >>> metrics = opt.metrics(opt.step(p, jnp.array([3.0, -4.0]), opt.states())[1])
        >>> print(metrics["grad_norm"], metrics["update_norm/default"])
        5.0 2.5

    Args:
        by: `"path"` reports each parameter in place of each group. One whose layout has an `s`
            then gets an array, with a value for each layer.
    """

    by: Literal["group", "path"] = "group"

    key = "stats"
    order = 45
    follows_updates = observes = True

    def observer(self, params: Mapping[str, Observed], stack: Sequence[type[Wrapper]]) -> Table:
        entries = {path: Entry.of(path, x, self.by == "path") for path, x in params.items()}
        return Table(entries, any(x.clips for x in stack), any(x.writes_weights for x in stack))

    def update(self, data: StepData, inner: Inner, context: StepContext) -> StepData:
        table, gate = data.observer, data.gate
        assert isinstance(table, Table)
        if data.clipping:
            squares, (unit, share) = data.clipping
            data = note(data, gate, grad_norm=squares.each(), clip_factor=unit * share)
        else:
            data, squares = with_squares(data)
            data, one = note(data, gate, grad_norm=squares.each()), one_after(squares)
            # Not under AGC, which reads a gradient twice: XLA would store the product.
            waiting = (path for path in data.grads if not table.entries[path].flags)
            data = data.replace(grads=data.grads | {p: scaled(data.grads[p], one) for p in waiting})
        data = inner(data)

        def found(name: str) -> Numbers:
            return {path: own[name] for path, own in data.measures.items() if name in own}

        counts = {name: table.column(found(name)) for name in table.counts}
        late = {"grad_norm": table.column(found(GRAD_NORM))} if found(GRAD_NORM) else {}
        new = note(data, gate, update_norm=jnp.sqrt(table.column(found("moved"))), **counts, **late)
        sizes = table.param_norms(data, {} if table.has_later_moves else found("size"))
        return note(new, None, param_norm=sizes)
