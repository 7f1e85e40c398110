"""The optimizers that the language benchmarks compare, and the five settings that each tunes."""

from collections.abc import Callable
from typing import Any, NamedTuple

Group = dict[str, Any]
ROLES = {"vectors": "vector", "ends": ["embedding", "input", "head"], "hidden": "hidden"}


class Setting(NamedTuple):
    """One point of a search.

    Attributes:
        lr, ends: The rate; and the factor on it for the tables and the head.
        beta2: For Adafactor, its `decay_rate`.
    """

    lr: float
    ends: float = 1
    momentum: float = 0.9
    beta2: float = 0.99
    decay: float = 0.1


def like_adam(opt: str, **more: Any) -> Callable[[Setting], Group]:
    return lambda x: {
        "opt": opt,
        **{"beta1": x.momentum, "beta2": x.beta2, "weight_decay": x.decay},
        **more,
    }


def muon(x: Setting) -> Group:
    return {"opt": "Muon", "scale": "match_adamw", "momentum": x.momentum, "weight_decay": x.decay}


def companion(x: Setting) -> Group:
    """Adafactor, with rates of Adam's size."""
    absolute = {"multiply_by_parameter_scale": False, "min_dim_size_to_factor": 32}
    return {"opt": "Adafactor", **absolute, "decay_rate": x.beta2}


def adafactor(x: Setting) -> Group:
    narrow = {"momentum": x.momentum, "state_dtype": "int8"}
    return companion(x) | narrow | {"weight_decay_rate": x.decay}


def on_hyperball(x: Setting) -> Group:
    return {"opt": "Muon", "momentum": x.momentum, "hyperball": True}


class Recipe(NamedTuple):
    """What each group gets from a setting. Vectors get no decay.

    Attributes:
        start: Where the search starts: at the rule's usual values, and a rate that suits them.
        rest: The rule for all but the hidden matrices, if it is another.
        decays: Whether the rate falls to 0 at the end of a run.
    """

    start: Setting
    hidden: Callable[[Setting], Group]
    rest: Callable[[Setting], Group] | None = None
    decays: bool = True

    def groups(self, x: Setting) -> dict[str, Group]:
        ends = (self.rest or self.hidden)(x) | {"lr": x.lr * x.ends}
        vectors = {name: None if "weight_decay" in name else value for name, value in ends.items()}
        rate = {"lr": x.lr}
        return {"vectors": vectors | rate, "ends": ends, "hidden": self.hidden(x) | rate}

    def config(self, x: Setting) -> dict[str, Any]:
        groups = [{"name": n, "role": ROLES[n], **own} for n, own in self.groups(x).items()]
        return {"groups": groups, "clip_norm": 1.0}


RECIPES = {
    "AdamW": Recipe(Setting(0.005), like_adam("AdamW")),
    "NAdamW": Recipe(Setting(0.005), like_adam("AdamW", nesterov=True)),
    "ScheduleFreeAdamW": Recipe(Setting(0.02), like_adam("ScheduleFreeAdamW"), decays=False),
    "Adafactor": Recipe(Setting(0.005, beta2=0.8, decay=5e-4), adafactor),
    "Lion": Recipe(Setting(0.0025, decay=0.5), like_adam("Lion")),
    "SOAP": Recipe(Setting(0.01), like_adam("SOAP"), like_adam("AdamW")),
    "Muon": Recipe(Setting(0.01, momentum=0.95, beta2=0.8), muon, companion),
    "Muon with AdamW": Recipe(Setting(0.01), muon, like_adam("AdamW")),
    "Muon, hyperball": Recipe(
        Setting(0.02, ends=0.5, momentum=0.95, beta2=0.8, decay=5e-4),
        on_hyperball,
        lambda x: companion(x) | {"weight_decay_rate": x.decay},
    ),
}
SHIPPED = {  # with the settings that their searches found, at 512 words
    "fast.yaml": ("Muon", Setting(0.01, 2.83, 0.9, 0.8, 0.1)),
    "small.yaml": ("Adafactor", Setting(0.0025, 16, 0.6, 0.8, 5e-4)),
}
