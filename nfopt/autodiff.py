"""`value_and_grad`, with sparse gradients for embedding tables.

The loss is traced to a jaxpr, and evaluated with zeros added to the result of each lookup. The
gradient of those zeros is the gradient of the rows that were read.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from nfopt.arrays import varying
from nfopt.arrays.boxes import unboxed_paths
from nfopt.arrays.sparse import SparseGrad, psum
from nfopt.arrays.trees import Flat, PyTree, is_trainable
from nfopt.errors import NfoptError
from nfopt.hypers import Hyper
from nfopt.jaxprs.tables import BySite, DenseUseError, Rewriter, Table
from nfopt.jaxprs.trace import Trace
from nfopt.plan.selectors import matching

Arrays = dict[str, Any]
ON_DENSE = Hyper(kind="static", choices=("error", "dense"))


def value_and_grad(
    loss_fn: Callable[..., Any],
    has_aux: bool = False,
    sparse: str | Sequence[str] = "*/embeddings",
    *,
    on_dense: Literal["error", "dense"] = "error",
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, but the gradient of each matching table is a `SparseGrad`.

    It finds the lookups of `hk.Embed`, Flax's `Embed`, indexing, `jnp.take` and slices of whole
    rows, also inside jit, scan, remat, vmap and cond. It never drops gradient.

    Examples:
        >>> def loss(params, ids):
        ...     return params["embed"]["embeddings"][ids].sum()
        >>> params = {"embed": {"embeddings": jnp.ones((1000, 2))}}
        >>> _, grads = value_and_grad(loss)(params, jnp.array([7, 3]))
        >>> grads["embed"]["embeddings"].indices.tolist()
        [7, 3]

    Args:
        loss_fn: Its first argument is the params. It is traced, as under jit.
        has_aux: Whether it returns `(loss, aux)`.
        sparse: Globs on the paths of the tables.
        on_dense: What to do for a table that also gets gradient in another way, from tied output
            weights or an L2 term: raise an `"error"`, or return a `"dense"` gradient for it.
    """
    ON_DENSE.check("on_dense", on_dense)

    @functools.wraps(loss_fn)
    def wrapped(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        tree = Flat.of(params)
        arrays = {path: leaf for path, leaf in tree.leaves.items() if is_trainable(leaf)}

        def with_aux(arrays: Arrays) -> tuple[Any, Any]:
            out = loss_fn(tree.rebuild(arrays), *args, **kwargs)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise NfoptError("With has_aux, loss_fn must return a pair, (loss, aux).")
            return (out[0], out[1]) if has_aux else (out, None)

        tables = find_tables(sparse, arrays, unboxed_paths(params))
        out, grads = differentiate(with_aux, arrays, tables, on_dense)
        return out if has_aux else out[0], tree.rebuild({**dict.fromkeys(tree.leaves), **grads})

    return wrapped


def find_tables(sparse: Any, arrays: Mapping[str, Any], unboxed: Mapping[str, str]) -> set[str]:
    tables = matching(sparse, arrays, unboxed, "sparse")
    for path in tables:
        if not arrays[path].shape:
            raise NfoptError(
                f"sparse picks {path!r}, a scalar, which has no rows. Narrow the glob."
            )
    return tables


def differentiate(
    loss: Callable[[Arrays], tuple[Any, Any]],
    arrays: Arrays,
    tables: Collection[str],
    on_dense: str,
) -> tuple[tuple[Any, Any], Arrays]:
    """`jax.value_and_grad(loss, has_aux=True)(arrays)`, with sparse gradients for `tables`."""
    if not tables:
        return jax.value_and_grad(loss, has_aux=True)(arrays)
    trace = Trace(loss, arrays)

    def evaluate(inputs: Arrays, nudges: BySite) -> tuple[Any, tuple[Any, BySite]]:
        # Lookups read `arrays`: constant for this gradient, but not for one taken around it.
        rewriter = Rewriter(arrays, inputs, nudges)
        args = [Table(path) if path in tables else inputs[path] for path in sorted(arrays)]
        value, aux = trace.as_results(rewriter.dense(trace.walk(rewriter, args), "being returned"))
        return value, (aux, rewriter.ids)

    def rows_read(arrays: Arrays) -> BySite:
        _, (_, ids) = evaluate(arrays, {})
        return {site: arrays[site[0]][ids[site]] for site in ids}

    nudges = jax.tree.map(lambda x: varying.full_like(x, 0), jax.eval_shape(rows_read, arrays))
    # A lookup that only feeds a metric must touch no row. A table is differentiated only if it
    # seems to be used densely, so that its guard can name the use.
    reached, live = _reached(lambda *inputs: evaluate(*inputs)[0], arrays, nudges)
    inputs = {path: x for path, x in arrays.items() if path not in tables or reached[path]}
    nudges = {site: x for site, x in nudges.items() if live[site]}
    try:
        gradient = jax.value_and_grad(evaluate, argnums=(0, 1), has_aux=True)
        (value, (aux, ids)), (grads, rows) = gradient(inputs, nudges)
    except DenseUseError as error:
        if on_dense == "error":
            raise NfoptError(str(error)) from None
        return differentiate(loss, arrays, set(tables) - {error.path}, on_dense)
    for path in tables:
        parts = [_flat(ids[site], rows[site], arrays[path]) for site in rows if site[0] == path]
        grads[path] = _join(parts, arrays[path])
    return (value, aux), grads


def _reached(function: Callable[..., Any], *args: PyTree) -> PyTree:
    """For each array in `args`, whether the gradient of `function` can reach it."""
    return Trace(lambda *tangents: jax.jvp(function, args, tangents)[1], *args).used_arguments()


def _flat(ids: jax.Array, rows: jax.Array, table: jax.Array) -> SparseGrad:
    """One lookup's gradient. As in `jax.grad`, it is summed over devices that share the table."""
    rows = rows.reshape((ids.size, *table.shape[1:]))
    real = (ids >= 0).reshape((ids.size,) + (1,) * (table.ndim - 1))
    grad = SparseGrad(ids.ravel(), jnp.where(real, rows, 0))
    for axis in sorted(varying.axes_of(ids) - varying.axes_of(table), key=str):
        grad = psum(grad, axis)
    return grad


def _join(parts: list[SparseGrad], table: jax.Array) -> SparseGrad:
    empty = SparseGrad(jnp.zeros(0, jnp.int32), jnp.zeros((0, *table.shape[1:]), table.dtype))
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *(parts or [empty]))
