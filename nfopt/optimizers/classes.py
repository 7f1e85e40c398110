"""The optimizer classes. Editors read their signatures from the generated `classes.pyi`."""

from nfopt import wrappers
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.shells import shell, wrapper_shell
from nfopt.optimizers.wrapped import Wrapped
from nfopt.rules import adagrad, adam, adamax, agc, fromage, muon, rmsprop, sgd, soap


@shell(sgd.SGD)
class SGD(Optimizer): ...


@shell(agc.SGD_AGC)
class SGD_AGC(Optimizer): ...


@shell(adam.Adam)
class Adam(Optimizer): ...


@shell(adam.AdamW)
class AdamW(Optimizer): ...


@shell(adamax.Adamax)
class Adamax(Optimizer): ...


@shell(rmsprop.RMSProp)
class RMSProp(Optimizer): ...


@shell(adagrad.Adagrad)
class Adagrad(Optimizer): ...


@shell(fromage.Fromage)
class Fromage(Optimizer): ...


@shell(muon.Muon)
class Muon(Optimizer): ...


@shell(soap.SOAP)
class SOAP(Optimizer): ...


@wrapper_shell(wrappers.SAM)
class SAM(Wrapped): ...


@wrapper_shell(wrappers.SkipNonFinite)
class SkipNonFinite(Wrapped): ...


@wrapper_shell(wrappers.Accumulate)
class Accumulate(Wrapped): ...


@wrapper_shell(wrappers.ClipGlobalNorm)
class ClipGlobalNorm(Wrapped): ...


@wrapper_shell(wrappers.EMA)
class EMA(Wrapped): ...


@wrapper_shell(wrappers.Lookahead)
class Lookahead(Wrapped): ...
