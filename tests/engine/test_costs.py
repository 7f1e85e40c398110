"""Counts of traces, kernels and collectives, which stand for time without a clock."""

import collections
import dataclasses
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nfopt
from tests.support.cases import numbers_on

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="counts XLA's CPU kernels")


def layers(count):
    shapes = {"w": (8, 8), "b": (8,)}
    return {f"l{i}": {n: np.ones(s, np.float32) for n, s in shapes.items()} for i in range(count)}


def compiled_text(opt, params, states, options):
    step = jax.jit(opt.step, donate_argnums=(0, 2))
    return step.lower(params, params, states).compile(options).as_text()


def operations(text):
    """How often each occurs outside fusions."""
    found = re.findall(r"= (?:\(.*?\)|\S+) ([\w-]+)\(", text[text.index("\nENTRY") :])
    return collections.Counter(found)


@pytest.mark.parametrize(("state_dtype", "times"), [("float32", 1), ("int8", 2)])
def test_a_rule_is_traced_for_each_shape_and_not_for_each_array(state_dtype, times):
    traced = []

    @dataclasses.dataclass(frozen=True)
    class Counted(nfopt.Rule):
        lr: float

        def init(self, param):
            return {"sum": jnp.zeros_like(param)}

        def update(self, param, grad, buffers, t):
            traced.append(param.shape)
            return param - self.lr * grad, {"sum": buffers["sum"] + grad}

    params = layers(20)
    config = {"opt": Counted, "lr": 0.1, "state_dtype": state_dtype, "clip_norm": 1, "ema": 0.9}
    opt = nfopt.from_config(params, config | {"lr_scales": {"l1*": 0.5, "l[!1]*": 0.25}})
    jax.eval_shape(lambda p: opt.step(p, p, opt.init(p)), params)
    assert sorted(traced) == [(8,)] * times + [(8, 8)] * times


@on_cpu
@pytest.mark.parametrize(
    ("config", "packed", "most"),
    [
        ({"opt": "SGD", "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}, False, 3),
        ({"opt": "AdamW"}, False, 7),  # p, m, v, two bias corrections, the count and its copy
        ({"opt": "AdamW"}, True, 7),
    ],
    ids=["SGD", "AdamW", "packed"],
)
def test_kernels_and_copies_for_each_further_array(config, packed, most, usual_compiler):
    def count(params):
        opt = nfopt.from_config(params, {"lr": 0.1, **config})
        states = opt.pack(opt.states()) if packed else opt.states()
        found = operations(compiled_text(opt, params, states, usual_compiler))
        return found["fusion"] + found["copy"]

    assert count(layers(10)) - count(layers(5)) <= 10 * most


@on_cpu
def test_arrays_of_one_shape_share_their_kernels_though_their_counts_are_packed(usual_compiler):
    """XLA compiles equal kernels once. An index that is built into one makes it differ."""

    def indices(params):
        opt = nfopt.AdamW(params, 0.1)
        text = compiled_text(opt, params, opt.pack(opt.states()), usual_compiler)
        return set(re.findall(r"constant\(.*?\)|slice=\S+", text[: text.index("\nENTRY")]))

    assert indices(layers(2)) == indices(layers(4))


@pytest.mark.parametrize("rule", ["AdamW", "RMSProp"])
def test_init_and_adopt_compile_nothing_for_a_new_shape(rule, caplog):
    def compiles(rows):
        params = {f"w{n}": jax.device_put(np.ones((n, 3), np.float32)) for n in rows}
        opt = nfopt.from_config(params, numbers_on(rule) | {"ema": 0.9})
        caplog.clear()
        with jax.log_compiles():
            opt.adopt(params, opt.init(params))
        return caplog.text.count("Compiling")

    compiles([1])
    assert compiles(range(101, 104)) == 0


@on_cpu
@pytest.mark.parametrize("where", ["pmap", "mesh", "zero"])
def test_a_train_step_reduces_all_its_gradients_together(where):
    def count(params):
        def loss(params, rng, x):
            return sum(jnp.mean(jnp.tanh(x @ p["w"] + p["b"])) for p in params.values())

        opt = nfopt.ClipGlobalNorm(nfopt.AdamW(params, 0.1), 1)
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
        on = {"devices": 2} if where == "pmap" else {"mesh": mesh, "shard_states": where == "zero"}
        step = nfopt.make_train_step(loss, opt, **on)
        lowered = step.lower(step.abstract(params), np.ones((4, 8), np.float32))
        found = operations(lowered.compile().as_text())
        return {name: n for name, n in found.items() if name.startswith(("all-", "collective"))}

    # On a CPU, XLA has no pass that combines all-gathers, so ZeRO has one for each array.
    gathers = {"all-gather": 6} if where == "zero" else {}
    assert count(layers(3)) == {"all-reduce": 1, **gathers}


def test_the_import_loads_no_optional_or_heavy_module():
    code = "import sys, jax; old = set(sys.modules); import nfopt; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.split(".")[0] for name in loaded} - set(sys.stdlib_module_names)
    assert packages == {"nfopt"}
