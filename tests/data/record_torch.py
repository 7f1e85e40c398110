"""Records what PyTorch's optimizers do to fixed params and gradients, in torch*.json.

Run it with a Python that has torch and NumPy: `python tests/data/record_torch.py`.
"""

import importlib.metadata
import json
from pathlib import Path

import numpy as np

SHAPES = {"w": (3, 2), "b": (2,)}
# The size of the gradients at each step. It falls, so that AMSGrad and Adamax use their maxima.
SCALES = [1.0, 3.0, 0.5, 0.1, 0.0, 0.01, 2.0, 0.2, 0.05, 0.1]

# Both libraries take these names and keywords, so what is left out tests the defaults.
CASES = [
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.7, 0.9), "eps": 0.05, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.9, 0.5), "eps": 0.05, "amsgrad": True}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": 0.1, "betas": (0.8, 0.5), "weight_decay": 0.2, "amsgrad": True}),
    ("Adamax", {}),
    ("Adamax", {"lr": 0.1, "betas": (0.7, 0.8), "eps": 0.05, "weight_decay": 0.1}),
]

TABLE, IDS_PER_STEP = (9, 3), 5
# nfopt's config, PyTorch's optimizer and its keywords, and whether the gradient is sparse.
# SparseAdam adds eps before bias correction, so the two agree only at a tiny eps.
TINY = {"lr": 0.1, "eps": 1e-30}
ADAGRAD = {"lr": 0.1, "eps": 0.05}
SPARSE_CASES = [
    ({"opt": "Adam", **TINY}, "SparseAdam", TINY, True),
    ({"opt": "Adagrad", "lr": 0.1}, "Adagrad", {"lr": 0.1}, True),
    ({"opt": "Adagrad", "lr": 0.1}, "Adagrad", {"lr": 0.1}, False),
    (
        {"opt": "Adagrad", **ADAGRAD, "initial_accumulator": 0.3},
        "Adagrad",
        {**ADAGRAD, "initial_accumulator_value": 0.3},
        True,
    ),
    (
        {"opt": "Adagrad", **ADAGRAD, "weight_decay": 0.1},
        "Adagrad",
        {**ADAGRAD, "weight_decay": 0.1},
        False,
    ),
]


def record():
    import torch  # Not at the top: pytest imports this file for doctests, without torch installed.

    rng = np.random.default_rng(0)

    def draw(scale):
        return {key: rng.normal(0, scale, shape).round(4) for key, shape in SHAPES.items()}

    start, gradients = draw(1.0), [draw(scale) for scale in SCALES]
    cases = []
    for name, keywords in CASES:
        params = {key: torch.tensor(value) for key, value in start.items()}
        optimizer = getattr(torch.optim, name)(params.values(), **keywords)
        for grads in gradients:
            for key, param in params.items():
                param.grad = torch.tensor(grads[key])
            optimizer.step()
        cases.append({"config": {"opt": name, **keywords}, "final": params})
    return {"torch": torch.__version__, "params": start, "grads": gradients, "cases": cases}


def record_states():
    """Each run of `record` half-way: the weights and states, with a weight as PyTorch has it."""
    import torch

    problem, cases = record(), []
    for (name, keywords), case in zip(CASES, problem["cases"], strict=True):
        params = {key: torch.tensor(value.T.copy()) for key, value in problem["params"].items()}
        optimizer = getattr(torch.optim, name)(params.values(), **keywords)
        for grads in problem["grads"][: len(SCALES) // 2]:
            for key, param in params.items():
                param.grad = torch.tensor(grads[key].T.copy())
            optimizer.step()
        states = {key: optimizer.state[param] for key, param in params.items()}
        cases += [case | {"params": params, "states": states}] * bool(states["w"])
    return {
        "torch": torch.__version__,
        "grads": problem["grads"][len(SCALES) // 2 :],
        "cases": cases,
    }


def record_sparse():
    import torch

    rng = np.random.default_rng(0)
    start = rng.normal(size=TABLE).round(4)
    ids = rng.integers(TABLE[0], size=(8, IDS_PER_STEP))
    values = rng.normal(size=(*ids.shape, TABLE[1])).round(4)
    cases = []
    for config, name, keywords, sparse in SPARSE_CASES:
        table = torch.tensor(start)
        optimizer = getattr(torch.optim, name)([table], **keywords)
        for step_ids, rows in zip(ids, values, strict=True):
            grad = torch.sparse_coo_tensor(step_ids[None], rows, TABLE, check_invariants=True)
            table.grad = grad if sparse else grad.to_dense()
            optimizer.step()
        cases.append({"config": config, "sparse": sparse, "final": table})
    inputs = {"table": start, "ids": ids, "values": values}
    return {"torch": torch.__version__, **inputs, "cases": cases}


def record_muon():
    """In PyTorch's layout a weight is (outputs, inputs). The file has Haiku's, the transpose."""
    import torch

    rng = np.random.default_rng(0)
    shapes = {"tall": (12, 5), "wide": (4, 9)}
    start, *gradients = (
        {key: rng.normal(size=shape).round(3) for key, shape in shapes.items()} for _ in range(5)
    )
    cases = []
    for scale, name, nesterov in [
        ("original",) * 2 + (True,),
        ("match_adamw", "match_rms_adamw", False),
    ]:
        keywords = {"lr": 0.1, "weight_decay": 0.1, "momentum": 0.9, "nesterov": nesterov}
        params = {key: torch.tensor(value.T.copy()) for key, value in start.items()}
        optimizer = torch.optim.Muon(params.values(), adjust_lr_fn=name, **keywords)
        for grads in gradients:
            for key, param in params.items():
                param.grad = torch.tensor(grads[key].T.copy())
            optimizer.step()
        final = {key: param.T for key, param in params.items()}
        cases.append({"config": {"opt": "Muon", "scale": scale, **keywords}, "final": final})
    return {"torch": torch.__version__, "params": start, "grads": gradients, "cases": cases}


def record_schedule_free():
    """This one needs the package `schedulefree` too."""
    import schedulefree
    import torch

    problem, cases = record(), []
    others = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1, "warmup_steps": 4}
    for keywords in ({}, others | {"r": 0.5, "weight_lr_power": 1.5}):
        params = {key: torch.tensor(value) for key, value in problem["params"].items()}
        optimizer = schedulefree.AdamWScheduleFree(params.values(), **keywords)
        optimizer.train()
        for grads in problem["grads"]:
            for key, param in params.items():
                param.grad = torch.tensor(grads[key])
            optimizer.step()
        final = {key: param.clone() for key, param in params.items()}
        optimizer.eval()
        config = {"opt": "ScheduleFreeAdamW", **keywords}
        cases.append({"config": config, "final": final, "averaged": params})
    return problem | {"schedulefree": importlib.metadata.version("schedulefree"), "cases": cases}


if __name__ == "__main__":
    files = {
        "torch.json": record,
        "torch_states.json": record_states,
        "torch_sparse.json": record_sparse,
        "torch_muon.json": record_muon,
        "schedule_free.json": record_schedule_free,
    }
    for file, results in ((file, make()) for file, make in files.items()):
        text = json.dumps(results, default=lambda array: array.tolist())
        Path(__file__).with_name(file).write_text(text + "\n")
