"""Functional optimizers for JAX and Haiku, with hyperparameters keyed by parameter path."""

from nfopt.config.read import from_config
from nfopt.devices import broadcast, gather
from nfopt.errors import NfoptError
from nfopt.hypers import hyper
from nfopt.optimizer import Hybrid, Optimizer
from nfopt.optimizers import SGD, SGD_AGC, Adam, Adamax, AdamW, Fromage, RMSProp
from nfopt.registry import register
from nfopt.rules.agc import compute_norm, unitwise_norm
from nfopt.rules.base import Rule
from nfopt.schedules import (
    CosineDecay,
    Schedule,
    WarmupCosineDecay,
    WarmupExpDecay,
    WarmupStableDecay,
)

__all__ = [
    "SGD",
    "SGD_AGC",
    "Adam",
    "AdamW",
    "Adamax",
    "CosineDecay",
    "Fromage",
    "Hybrid",
    "NfoptError",
    "Optimizer",
    "RMSProp",
    "Rule",
    "Schedule",
    "WarmupCosineDecay",
    "WarmupExpDecay",
    "WarmupStableDecay",
    "broadcast",
    "compute_norm",
    "from_config",
    "gather",
    "hyper",
    "register",
    "unitwise_norm",
]
