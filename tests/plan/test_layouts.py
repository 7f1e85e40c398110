"""`layouts` and `kind`: what they accept, refuse and show."""

import json

import jax
import jax.numpy as jnp
import jsonschema
import ml_collections
import numpy as np
import optax
import pytest

import nfopt
from nfopt.cli.main import main
from nfopt.cli.schema import schema


def shaped(**shapes):
    return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}


def build(shape, layout, **config):
    return nfopt.from_config(
        shaped(w=shape), {"opt": "SGD", "lr": 0.1, "layouts": {"w": layout}} | config
    )


@pytest.mark.parametrize(
    ("layout", "shape", "seen", "kind"),
    [
        ("si*o", (2, 3, 3, 4, 5), "siiio 2 x (36, 5)", "matrix"),
        ("si*o", (2, 5), "so 2 x (5,)", "vector"),
        ("si*o", (2, 1, 1, 1, 5), "siiio 2 x (5,)", "vector"),
        ("si*o", (2,), "s 2 x ()", "vector"),
        ("siio", (2,), "s 2 x ()", "vector"),
        ("i*o", (), "()", "vector"),
        ("io", (7, 1), "io (7, 1)", "matrix"),
        ("i", (7,), "i (7, 1)", "matrix"),
        ("o*", (4, 3), "oo (12,)", "vector"),
        ("iioi", (3, 3, 4, 5), "iioi (45, 4)", "matrix"),
        (" ISO ", (4, 3, 5), "iso 3 x (4, 5)", "matrix"),
    ],
)
def test_what_a_rule_sees_and_its_kind(layout, shape, seen, kind):
    letters, seen = seen.split(" ", 1) if shape else ("", seen)
    opt = build(shape, layout, groups=[{"name": "picked", "kind": kind}])
    assert " ".join(
        opt.describe().splitlines()[-1].split()
    ) == f"w {shape} {letters} layouts {seen}".replace("  ", " ")
    with pytest.raises(nfopt.NfoptError, match="picks nothing"):
        build(shape, layout, groups=[{"kind": "vector" if kind == "matrix" else "matrix"}])


def test_kind_without_a_layout_goes_by_haikus_order():
    params = shaped(norm=(1, 1, 1, 4), column=(4, 1), scalar=(), stacked=(2, 4), conv=(1, 1, 2, 4))
    groups = [{"kind": "Vector", "lr": 0.5}]
    opt = nfopt.from_config(params, {"opt": "SOAP", "lr": 1, "groups": groups})
    assert {p for p in params if opt.get_hyper(p, "lr") == 0.5} == {"norm", "scalar"}
    with pytest.raises(nfopt.NfoptError, match="picks nothing"):
        nfopt.SOAP(shaped(stacked=(2, 4)), 1, stack_axes=1, groups=[{"kind": "vector"}])


@pytest.mark.parametrize(
    ("layout", "config", "message"),
    [
        ("io", {}, r"'w' picks 'w'.* is for 2 axes.*\(2, 3, 4\)"),
        ("ssii*o", {}, "at least 4 axes"),
        ("HWIO", {}, "'HWIO' is no layout"),
        ("s*i*o", {}, "is no layout"),
        (3, {}, "3 is no layout"),
        ("sio", {"layouts": "sio"}, "mapping from glob to layout"),
        ("sio", {"layouts": {"v": "sio"}}, "'v' picks nothing"),
        ("sio", {"layouts": {"*": "sio", "w": "iio"}}, r"'w' picks nothing: '\*' comes first"),
        ("sio", {"opt": "Muon", "stack_axes": 1}, "'w'.*both stack_axes and the layout"),
        ("sio", {"opt": "SGD_AGC", "unit_axis": 0}, "both unit_axis and the layout"),
        ("soo", {"opt": "Muon"}, "kind: vector"),
        ("sio", {"momentum": 0.9, "sketch": 0.5}, "cannot have a sketch"),
        ("sio", {"lr_scales": {"w": [1, 1, 1]}}, "2 layers, and the list has 3"),
        ("iio", {"lr_scales": {"w": [1, 1]}}, "no layout with an s"),
        ("sio", {"lr_scales": {"w": [1, -1]}}, "factor for 'w' must be"),
        ("sio", {"groups": [{"kind": "bias"}]}, "kind cannot be 'bias'"),
        ("sio", {"opt": "optax.lamb"}, "optax.lamb cannot follow the layout 'sio'"),
        ("sio", {"opt": "optax.contrib.muon"}, "cannot follow"),
        ("iio", {"opt": "optax.sm3"}, "cannot follow"),
    ],
)
def test_what_is_refused(layout, config, message):
    with pytest.raises(nfopt.NfoptError, match=message):
        build((2, 3, 4), layout, **config)


def test_a_sparse_gradient_needs_rows():
    opt, grad = build((4, 3), "oi"), nfopt.SparseGrad(jnp.array([0]), jnp.ones((1, 3)))
    with pytest.raises(
        nfopt.NfoptError, match="'w': With the layout 'oi', it cannot have a Sparse"
    ):
        opt.step({"w": jnp.ones((4, 3))}, {"w": grad}, opt.states())


CLIPPED = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1)), 3)


@pytest.mark.parametrize(
    ("opt", "layout"),
    [
        (CLIPPED, "sio"),
        ("optax.lamb", "iio"),
        ("optax.lamb", None),
        ("optax.contrib.prodigy", "sio"),
    ],
    ids=["chain", "lamb", "null", "prodigy"],
)
def test_an_optax_group_is_taken_where_the_layout_cannot_change_its_step(opt, layout):
    groups = [{"opt": opt} | ({} if opt is CLIPPED else {"lr": 0.1})]
    built = nfopt.Hybrid(shaped(a=(2, 3, 4), b=(2, 3, 4)), groups=groups, layouts={"*": layout})
    assert built.to_config()["layouts"] == {"*": layout}


def test_from_config_gives_a_models_layouts_to_a_config_that_has_none():
    for own, seen in [({}, "(4, 3)"), ({"layouts": {"w": "so"}}, "3 x (4,)")]:
        opt = nfopt.from_config(
            shaped(w=(3, 4)), {"opt": "SGD", "lr": 1} | own, layouts={"w": "oi"}
        )
        assert opt.describe().endswith(seen)


def test_a_config_dict_may_not_rely_on_the_order_of_globs():
    def config(layouts):
        return ml_collections.ConfigDict({"opt": "SGD", "lr": 0.1, "layouts": layouts})

    params = shaped(a=(2, 3), ab=(2, 3), b=(2, 3))
    assert " oi " in nfopt.from_config(params, config({"b": "oi", "a*": "io"})).describe()
    with pytest.raises(nfopt.NfoptError, match="a ConfigDict does not keep their order"):
        nfopt.from_config(params, config({"a*": "io", "*b": "oi"}))


def test_a_users_field_or_hyperparameter_keeps_its_name(tmp_path):
    class Own(nfopt.Rule):
        kind: str = "a"
        layouts: float = 1.0

        def update(self, param, grad, buffers, t):
            return param - self.layouts * len(self.kind), {}

    class Subclass(nfopt.SGD):
        defaults = nfopt.SGD.defaults | {"layouts": 1.0}

        def update_param(self, param, grad, state, opt_params):
            return param - opt_params["layouts"], state

    zero = jnp.zeros(())
    own = nfopt.from_config(zero, {"opt": Own, "layouts": 2, "groups": [{"kind": "Vector"}]})
    subclass = Subclass(zero, 0.1, layouts=5.0)
    assert [opt.step(zero, zero, opt.states())[0] for opt in (own, subclass)] == [-12, -5]
    assert own.get_hyper("", "kind") == "Vector"


FILES = {
    "yaml": "opt: Muon\nlr: 0.1\nlayouts:\n  v: null\n  '*': SI*O\nlr_scales: {w: [5e-1, '1']}\n",
    "toml": 'opt = "Muon"\nlr = 0.1\nlr_scales.w = [0.5, 1]\n[layouts]\nv = "none"\n"*" = "si*o"\n',
}


@pytest.mark.parametrize("suffix", FILES)
def test_files_the_command_the_schema_and_to_config(suffix, tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / f"opt.{suffix}").write_text(FILES[suffix])
    (model := tmp_path / f"model_{suffix}.py").write_text(
        "import numpy as np\ndef f(): return {'w': np.ones((2, 3, 4)), 'v': np.ones((3, 3, 2, 5))}"
    )
    assert main(["check", str(path)]) == main(["check", str(path), "--model", f"{model}:f"]) == 0
    out, errors = capsys.readouterr()
    lines = {" ".join(line.split()) for line in out.splitlines()}
    assert lines >= {
        "lr x [0.5, 1] for w",
        "w (2, 3, 4) sio layouts 2 x (3, 4) default Muon [0.5, 1] 100",
        "v (3, 3, 2, 5) layouts (18, 5) default Muon 364",
    }
    assert not errors
    opt = nfopt.from_config(shaped(w=(2, 3, 4), v=(3, 4)), path)
    config = json.loads(json.dumps(opt.to_config()))
    assert (config["layouts"], config["lr_scales"]) == ({"v": None, "*": "si*o"}, {"w": [0.5, 1]})
    jsonschema.validate(config, schema())
    assert opt.get_opt_params("w", 0)["lr"].tolist() == [0.05, 0.1]


def test_a_layout_that_says_what_was_guessed_does_not_stop_a_restore(tmp_path):
    params = {"w": jnp.ones((2, 3, 4))}
    before, after = (nfopt.Muon(params, 0.1, layouts={"w": x}) for x in (None, "sio"))
    state = nfopt.TrainState(params, None, before.states(), jax.random.key(0), 3)
    nfopt.Checkpoints(tmp_path, before).save(state)
    assert nfopt.Checkpoints(tmp_path, after).restore(state).step == 3


def test_a_checkpoint_knows_the_layouts_that_matter(tmp_path):
    params = {"muon": jnp.ones((2, 3)), "adam": jnp.ones((2, 3))}

    def checkpoints(scales=(1, 1), **layouts):
        groups = [{"match": "adam", "opt": "Adam", "lr": 0.1}]
        opt = nfopt.Muon(params, 0.1, groups=groups, layouts=layouts, lr_scales={"adam": scales})
        state = nfopt.TrainState(params, None, opt.states(), jax.random.key(0), 3)
        return nfopt.Checkpoints(tmp_path, opt), state

    def restore(**changes):
        folder, state = checkpoints(**{"adam": "so"} | changes)
        return folder.restore(state)

    folder, state = checkpoints(adam="so")
    folder.save(state)
    assert restore(muon="io", adam="si").step == 3
    with pytest.raises(nfopt.NfoptError, match="the layout was io and is now oi for 'muon'"):
        restore(muon="oi")
    with pytest.raises(nfopt.NfoptError, match=r"was \[1.0, 1.0\] and is now \[1.0, 0.5\]"):
        restore(scales=[1, 0.5])
