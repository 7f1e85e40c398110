"""Running a rule so that XLA can update narrow buffers in place.

A rule computes a buffer and goes on to use it. If only a narrow form is stored, XLA keeps the
float32 value in a temporary, or copies the old buffer to compute it twice. So the rule is traced,
and replayed with each buffer encoded as soon as it is made: what follows reads it as stored.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nfopt.arrays import varying
from nfopt.arrays.jaxprs import bind, is_literal, reads_input
from nfopt.storage.precision import Arrays, Format, RandomBits, with_derivative_of

Apply = Callable[[Arrays], tuple[Any, Arrays]]  # the rule: buffers -> (a result, new buffers)
_COSTLY = ("dot_general", "conv_general", "cond", "scan", "while", "sort", "reduce_sum")


def update(
    apply: Apply, formats: Mapping[str, Format], stored: Arrays, bits: RandomBits, zero: jax.Array
) -> tuple[Any, Arrays]:
    """The first result of `apply`, and the new buffers as stored.

    A block's scale needs the new values in one pass, and its codes need them in the next. So every
    value has a twin, computed from inputs with `zero` added. That is an `opaque_zero`, so XLA does
    not merge the two and store the result. Unused twins cost nothing.
    """

    def disguise(x: Any) -> Any:
        is_number = jnp.issubdtype(x.dtype, jnp.integer) or jnp.issubdtype(x.dtype, jnp.floating)
        keeps_type = varying.axes_of(zero) <= varying.axes_of(x)
        return x + zero.astype(x.dtype) if is_number and x.ndim and keeps_type else x

    def both(form: Format, arrays: Arrays) -> tuple[Any, Any]:
        return form.decode(arrays), form.decode({key: disguise(arrays[key]) for key in form.keys})

    old = {name: form.decode(stored) for name, form in formats.items()}
    narrow = {name: form for name, form in formats.items() if form.is_narrow}
    traced, shapes = jax.make_jaxpr(apply, return_shape=True)(old)
    jaxpr, results = traced.jaxpr, jax.tree.structure(shapes)
    inputs = jax.tree.unflatten(jax.tree.structure(old), jaxpr.invars)
    outputs = jax.tree.unflatten(results, range(len(jaxpr.outvars)))[1]
    given = zip(jaxpr.constvars + jaxpr.invars, traced.consts + jax.tree.leaves(old), strict=True)
    values = {var: (x, disguise(x)) for var, x in given}
    values.update({inputs[name]: both(form, stored) for name, form in narrow.items()})
    # Only a buffer that carries over its old value, and so its rounding errors. And not a copy of
    # the new parameter, which must not be rounded with it.
    recurrent = {
        id(jaxpr.outvars[outputs[name]]): form
        for name, form in narrow.items()
        if reads_input(jaxpr, jaxpr.invars.index(inputs[name]))[outputs[name]]
        and jaxpr.outvars[outputs[name]] is not jaxpr.outvars[0]
    }

    def read(variables: Any, side: int) -> list[Any]:
        return [var.val if is_literal(var) else values[var][side] for var in variables]

    encoded: dict[str, Arrays] = {}
    for eqn in jaxpr.eqns:
        made = bind(eqn, read(eqn.invars, 0))
        twins = made if eqn.primitive.name.startswith(_COSTLY) else bind(eqn, read(eqn.invars, 1))
        for var, value, twin in zip(eqn.outvars, made, twins, strict=True):
            values[var] = value, twin
            if form := recurrent.get(id(var)):
                encoded[form.name] = form.encode(value, bits, twin, stored)
                as_stored, twin = both(form, encoded[form.name])
                values[var] = with_derivative_of(value, as_stored), twin
    result, new = jax.tree.unflatten(results, read(jaxpr.outvars, 0))
    parts = (encoded.get(name) or form.encode(new[name], bits) for name, form in formats.items())
    return result, {key: array for part in parts for key, array in part.items()}
