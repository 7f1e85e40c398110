"""The host and the devices give one checksum, which is that of the documented formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nfopt.arrays import checksums

DTYPES = ["bool", "int4", "int8", "float8_e4m3fn", "bfloat16", "uint32", "float32", "complex64"]


def by_formula(words):
    total = 0
    for place, word in enumerate(words):
        x = (word + place * 0x9E3779B9) % 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        total += x ^ x >> 13
    return total % 2**32


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_ways_agree(dtype, monkeypatch):
    numbers = np.random.default_rng(0).integers(-8, 8, (3, 50, 7))
    arrays = {"x": jnp.asarray(numbers).astype(dtype), "one": jnp.ones((), dtype)}
    monkeypatch.setattr(checksums, "_BLOCK", 256)
    on_host = checksums.checksums(arrays)
    monkeypatch.setattr(checksums, "WORTH_COMPILING", 0)
    assert checksums.checksums(arrays) == on_host


def test_the_formula_holds_for_words_in_row_major_order():
    array = np.random.default_rng(0).normal(size=(5, 3)).T
    assert checksums.checksums({"x": array})["x"] == by_formula(array.ravel().view("u4").tolist())


@pytest.mark.parametrize("limit", [0, checksums.WORTH_COMPILING], ids=["devices", "host"])
def test_nan_and_infinity_are_found(limit, monkeypatch):
    monkeypatch.setattr(checksums, "WORTH_COMPILING", limit)
    arrays = {str(x): jnp.bfloat16([1, x]) for x in (2, np.nan, -np.inf)} | {"n": jnp.arange(2)}
    assert checksums.are_finite(arrays) == {"2": True, "nan": False, "-inf": False}


def test_small_arrays_compile_nothing(caplog):
    arrays = {str(n): jax.device_put(np.ones((2, n), np.float32)) for n in range(1, 20)}
    with jax.log_compiles():
        assert len(set(checksums.checksums(arrays).values())) == 19
        assert all(checksums.are_finite(arrays).values())
        assert all(map(checksums.same_rows, arrays.values()))
    assert not caplog.records
