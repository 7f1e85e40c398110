"""The optimizers that the language benchmarks compare, on the example transformer's paths."""

from typing import Any, NamedTuple

ADAMW = {"opt": "AdamW", "beta2": 0.95, "weight_decay": 0.1}
MUON = {"opt": "Muon", "weight_decay": 0.1, "scale": "match_adamw"}
NORMUON = MUON | {"opt": "NorMuon"}
SOAP = {"opt": "SOAP", "weight_decay": 0.1}
ONE_SIDED = SOAP | {"max_precond_dim": 512}  # so not along the vocabulary
ADAFACTOR = {"opt": "Adafactor", "min_dim_size_to_factor": 32}
ABSOLUTE = ADAFACTOR | {"multiply_by_parameter_scale": False}  # with rates of Adam's size
HYPERBALL = {"hyperball": True, "weight_decay": None}


class Recipe(NamedTuple):
    """Every group gets the same rate, which is all that is tuned.

    Attributes:
        rule: That of all the parameters that have no other. Vectors get it without decay.
        hidden: That of the matrices inside the blocks.
        ends: That of the embeddings and the output layer.
        rate: Around which the search starts.
        decays: Whether the rate falls to 0 at the end of a run.
    """

    rule: dict[str, Any]
    hidden: dict[str, Any] | None = None
    ends: dict[str, Any] | None = None
    rate: float = 0.01
    decays: bool = True

    def config(self, state_dtype: str = "float32") -> dict[str, Any]:
        vectors = {key: x for key, x in self.rule.items() if not key.startswith("cautious_")}
        vectors |= {"weight_decay": None} if "weight_decay" in vectors else {}
        groups = [
            {"name": "vectors", "kind": "vector", **vectors},
            {"name": "ends", "match": ["*/embeddings", "head/*"], **(self.ends or self.rule)},
            {"name": "hidden", **(self.hidden or self.rule)},
        ]
        common = {"lr": 1.0, "state_dtype": state_dtype}
        return {"groups": [group | common for group in groups], "clip_norm": 1.0}


RULES = {
    "AdamW": Recipe(ADAMW),
    "Muon": Recipe(ADAMW, MUON),
    "NorMuon": Recipe(ADAMW, NORMUON),
    "SOAP": Recipe(ADAMW, SOAP),
    "Lion": Recipe({"opt": "Lion", "weight_decay": 0.5}, rate=0.0025),
    "Adafactor": Recipe(ADAFACTOR, rate=0.04),
    "LAMB": Recipe(ADAMW | {"opt": "LAMB"}, rate=0.04),
    "LARS": Recipe({"opt": "LARS", "weight_decay": 1e-4}, rate=5.12),
    "ScheduleFreeAdamW": Recipe(ADAMW | {"opt": "ScheduleFreeAdamW"}, rate=0.02, decays=False),
}
VARIANTS = {
    "AdamW, nesterov": Recipe(ADAMW | {"nesterov": True}),
    "AdamW, cautious": Recipe(ADAMW | {"cautious": True}),
    "AdamW, cautious_decay": Recipe(ADAMW | {"cautious_decay": True}),
    "AdamW, hyperball": Recipe(ADAMW, ADAMW | HYPERBALL),
    "Muon, polar_express": Recipe(ADAMW, MUON | {"coefficients": "polar_express"}),
    "Muon, hyperball": Recipe(ADAMW, MUON | HYPERBALL),
    "SOAP, hyperball": Recipe(ADAMW, SOAP | HYPERBALL),
    "SOAP on all matrices": Recipe(ADAMW, SOAP, ONE_SIDED),
    "SOAP on all matrices, cautious": Recipe(
        ADAMW, SOAP | {"cautious": True}, ONE_SIDED | {"cautious": True}
    ),
    "Muon with Adafactor": Recipe(ABSOLUTE, MUON),
}
OLDER = {  # for the chart of memory
    "SGD": Recipe({"opt": "SGD", "momentum": 0.9, "nesterov": True}, rate=0.32),
    "SGD_AGC": Recipe(
        {"opt": "SGD_AGC", "momentum": 0.9, "nesterov": True, "clipping": 0.1}, rate=0.32
    ),
    "Adam": Recipe({"opt": "Adam", "beta2": 0.95}),
    "Adamax": Recipe({"opt": "Adamax"}, rate=0.02),
    "RMSProp": Recipe({"opt": "RMSProp", "decay": 0.9}, rate=0.005),
    "Adagrad": Recipe({"opt": "Adagrad"}, rate=0.08),
    "Fromage": Recipe({"opt": "Fromage"}, rate=0.04),
}
RECIPES = RULES | VARIANTS | OLDER
SHIPPED = {"muon.yaml": "Muon", "fast.yaml": "Muon with Adafactor", "small.yaml": "Adafactor"}
