"""The optimizer classes. Editors read their signatures from the generated `optimizers.pyi`."""

from nfopt.optimizer import Optimizer
from nfopt.rules import adam, adamax, agc, fromage, rmsprop, sgd
from nfopt.shells import shell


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


@shell(fromage.Fromage)
class Fromage(Optimizer): ...
