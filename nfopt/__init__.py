"""Functional optimizers for JAX and Haiku, with hyperparameters keyed by parameter path."""

from nfopt import nfnets as nfnets
from nfopt.arrays.devices import broadcast as broadcast, gather as gather
from nfopt.arrays.sparse import SparseGrad as SparseGrad, pmean as pmean, psum as psum
from nfopt.autodiff import value_and_grad as value_and_grad
from nfopt.checkpoints.manager import Checkpoints as Checkpoints
from nfopt.config.read import from_config as from_config
from nfopt.errors import NfoptError as NfoptError
from nfopt.hypers import hyper as hyper
from nfopt.interop import to_optax as to_optax
from nfopt.optimizers.base import Optimizer as Optimizer
from nfopt.optimizers.classes import (
    EMA as EMA,
    LAMB as LAMB,
    LARS as LARS,
    SAM as SAM,
    SGD as SGD,
    SGD_AGC as SGD_AGC,
    SOAP as SOAP,
    Accumulate as Accumulate,
    Adafactor as Adafactor,
    Adagrad as Adagrad,
    Adam as Adam,
    Adamax as Adamax,
    AdamW as AdamW,
    ClipGlobalNorm as ClipGlobalNorm,
    Fromage as Fromage,
    Lion as Lion,
    Lookahead as Lookahead,
    Muon as Muon,
    NorMuon as NorMuon,
    RMSProp as RMSProp,
    ScheduleFreeAdamW as ScheduleFreeAdamW,
    SkipNonFinite as SkipNonFinite,
    SkipSpikes as SkipSpikes,
    Stats as Stats,
)
from nfopt.optimizers.hybrid import Hybrid as Hybrid
from nfopt.optimizers.samsgd import SAMSGD as SAMSGD
from nfopt.plan.model import Model as Model, read_model as read_model
from nfopt.rules.agc import compute_norm as compute_norm, unitwise_norm as unitwise_norm
from nfopt.rules.base import Rule as Rule
from nfopt.rules.registry import register as register
from nfopt.schedules import (
    CosineDecay as CosineDecay,
    Piecewise as Piecewise,
    Schedule as Schedule,
    WarmupCosineDecay as WarmupCosineDecay,
    WarmupExpDecay as WarmupExpDecay,
    WarmupRsqrtDecay as WarmupRsqrtDecay,
    WarmupStableDecay as WarmupStableDecay,
)
from nfopt.train.build import make_train_step as make_train_step
from nfopt.train.state import TrainState as TrainState
from nfopt.train.step import TrainStep as TrainStep

__version__ = "0.3.0"

# All that is imported above is public. The other submodules are not.
__all__ = sorted(name for name, value in dict(globals()).items() if callable(value))
