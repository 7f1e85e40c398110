"""Functional optimizers for JAX and Haiku, with hyperparameters keyed by parameter path."""

from nfopt.arrays.devices import broadcast, gather
from nfopt.arrays.sparse import SparseGrad, pmean, psum
from nfopt.autodiff.grad import value_and_grad
from nfopt.checkpoints.manager import Checkpoints
from nfopt.config.read import from_config
from nfopt.errors import NfoptError
from nfopt.hypers import hyper
from nfopt.interop import to_optax
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.classes import (
    EMA,
    SAM,
    SGD,
    SGD_AGC,
    SOAP,
    Accumulate,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    ClipGlobalNorm,
    Fromage,
    Lookahead,
    Muon,
    RMSProp,
    SkipNonFinite,
)
from nfopt.optimizers.hybrid import Hybrid
from nfopt.optimizers.samsgd import SAMSGD
from nfopt.rules.agc import compute_norm, unitwise_norm
from nfopt.rules.base import Rule
from nfopt.rules.registry import register
from nfopt.schedules import (
    CosineDecay,
    Schedule,
    WarmupCosineDecay,
    WarmupExpDecay,
    WarmupStableDecay,
)
from nfopt.train.body import TrainState
from nfopt.train.step import TrainStep, make_train_step

__version__ = "0.1.0"

__all__ = [
    "EMA",
    "SAM",
    "SAMSGD",
    "SGD",
    "SGD_AGC",
    "SOAP",
    "Accumulate",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Checkpoints",
    "ClipGlobalNorm",
    "CosineDecay",
    "Fromage",
    "Hybrid",
    "Lookahead",
    "Muon",
    "NfoptError",
    "Optimizer",
    "RMSProp",
    "Rule",
    "Schedule",
    "SkipNonFinite",
    "SparseGrad",
    "TrainState",
    "TrainStep",
    "WarmupCosineDecay",
    "WarmupExpDecay",
    "WarmupStableDecay",
    "broadcast",
    "compute_norm",
    "from_config",
    "gather",
    "hyper",
    "make_train_step",
    "pmean",
    "psum",
    "register",
    "to_optax",
    "unitwise_norm",
    "value_and_grad",
]
