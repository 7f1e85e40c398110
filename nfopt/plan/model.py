"""`read_model`: what each parameter is, from one trace of the function that uses it."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from nfopt.arrays import devices, shardings
from nfopt.arrays.trees import Flat, PyTree, is_array, is_trainable
from nfopt.errors import UNBOUND_AXIS, NfoptError, table
from nfopt.jaxprs.trace import Trace
from nfopt.jaxprs.uses import find_uses
from nfopt.plan.roles import Verdict, judge


class Model:
    """What `read_model` returns. It stands in for an optimizer's params, and prints as a table.

    Attributes:
        params: The params' shapes, in their containers and with their shardings.
    """

    def __init__(self, params: PyTree, verdicts: Mapping[str, Verdict]) -> None:
        self.params, self._verdicts = params, dict(verdicts)

    @property
    def layouts(self) -> dict[str, str | None]:
        """By path, a letter for each axis. `None` if its uses disagree or cannot be followed."""
        return {path: x.letters for path, x in self._verdicts.items()}

    @property
    def roles(self) -> dict[str, str | None]:
        """By path: `vector`, `embedding`, `head`, `input` or `hidden`; `None` without a layout."""
        return {path: None if x.letters is None else x.role for path, x in self._verdicts.items()}

    def __repr__(self) -> str:
        leaves, rows = Flat.of(self.params).leaves, [("parameter", "shape", "role", "layout")]
        for path, (letters, role, doubt, *_) in self._verdicts.items():
            found = ("", f"not known: {doubt}") if letters is None else (role, letters)
            rows.append((path, str(leaves[path].shape), *found))
        return "\n".join(table(rows, numbers=0))


def verdicts_of(model: Model) -> Mapping[str, Verdict]:
    return model._verdicts


def read_model(f: Callable[..., Any], params: PyTree, /, *args: Any, **kwargs: Any) -> Model:
    """Finds each parameter's layout and role, from how `f(params, *args, **kwargs)` uses it.

    `f` is traced and never run, so any array may be a `jax.ShapeDtypeStruct`.

    Examples:
        >>> import jax.numpy as jnp, nfopt
        >>> def logits(params, ids):
        ...     x = params["table"][ids]
        ...     for layer in range(2):
        ...         x = jnp.tanh(x @ params["stack"][layer].T)
        ...     return x @ params["out"]
        >>> shapes = {"table": (9, 4), "stack": (2, 4, 4), "out": (4, 1)}
        >>> params = {name: jnp.ones(shape) for name, shape in shapes.items()}
        >>> nfopt.read_model(logits, params, jnp.array([1, 2, 3]))
        parameter  shape      role       layout
        out        (4, 1)     head       io
        stack      (2, 4, 4)  hidden     soi
        table      (9, 4)     embedding  io

    Args:
        f: A loss or a forward pass, such as Haiku's `apply`. It may use collectives.
        params: As for `Optimizer`. If they carry pmap's device axis, `f` sees them without it.
        args, kwargs: The other arguments. Those that are no arrays reach `f` as they are.
    """
    if not callable(f) or isinstance(params, Model) or not Flat.of(params).leaves:
        raise NfoptError(
            "read_model takes a function and then its arguments, the params first, as in "
            f"read_model(loss.apply, params, key, batch); got a {type(f).__name__} and a "
            f"{type(params).__name__}."
        )
    tree = Flat.of(params)
    arrays = {path: x for path, x in tree.leaves.items() if is_array(x)}
    trained = {path: x for path, x in arrays.items() if is_trainable(x)}
    lead = int(bool(trained and devices.replicas_of(trained, None)))
    own = tree.rebuild({path: _shape(x, lead) for path, x in arrays.items()})
    others = jax.tree.map(lambda x: _shape(x) if is_array(x) else x, (args, kwargs))

    placed = {p: _shape(x).update(sharding=devices.sharding_of(x)) for p, x in arrays.items()}
    try:
        verdicts = _read(f, own, others)
    except (TypeError, ValueError):  # On Explicit axes, a model may depend on how its arrays lie.
        if lead or not any(map(shardings.is_explicit, placed.values())):
            raise
        verdicts = _read(f, tree.rebuild(placed), (args, kwargs))
    return Model(tree.rebuild(placed), verdicts)


def _read(f: Callable[..., Any], params: PyTree, others: PyTree) -> dict[str, Verdict]:
    axes: list[tuple[str, int]] = []
    while True:
        try:
            return _find_verdicts(lambda p, x: f(p, *x[0], **x[1]), params, others, axes)
        except NameError as error:
            found = UNBOUND_AXIS.match(str(error))
            if found is None or (found[1], 1) in axes:
                raise
            axes.append((found[1], 1))


def _find_verdicts(
    f: Callable[[PyTree, PyTree], Any], params: PyTree, others: PyTree, axes: Any
) -> dict[str, Verdict]:
    """By path, for `f(params, others)`. `axes` has the names and sizes of its collectives' axes."""
    tree, (leaves, treedef) = Flat.of(params), jax.tree.flatten(others)
    paths = [path for path, x in tree.leaves.items() if is_trainable(x)]
    rest = [path for path, x in tree.leaves.items() if is_array(x) and not is_trainable(x)]
    places = [i for i, x in enumerate(leaves) if is_array(x)]

    def call(own: list[Any], given: list[Any]) -> list[Any]:
        traced = dict(enumerate(leaves)) | dict(zip(places, given, strict=True))
        rebuilt = tree.rebuild(dict(zip(paths + rest, own, strict=True)))
        results = f(rebuilt, jax.tree.unflatten(treedef, traced.values()))
        return list(filter(is_array, jax.tree.leaves(results)))

    own, given = [tree.leaves[path] for path in paths + rest], [leaves[i] for i in places]
    found = find_uses(Trace(call, own, given, axes=axes), range(len(paths)))
    return dict(zip(paths, judge(found), strict=True))


def _shape(array: Any, lead: int = 0) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(np.shape(array)[lead:], dtype)
