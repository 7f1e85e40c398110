"""Records what PyTorch's optimizers do to fixed params and gradients, in torch.json.

Run it with a Python that has torch and NumPy: `python tests/data/record_torch.py`.
"""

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


if __name__ == "__main__":
    text = json.dumps(record(), default=lambda array: array.tolist())
    Path(__file__).with_name("torch.json").write_text(text + "\n")
