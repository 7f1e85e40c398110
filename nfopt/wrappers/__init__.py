"""The wrappers: stages around the update, which work with any rule and in any stack."""

from typing import Any

from nfopt.wrappers.accumulate import Accumulate
from nfopt.wrappers.clip import ClipGlobalNorm
from nfopt.wrappers.ema import EMA
from nfopt.wrappers.lookahead import Lookahead
from nfopt.wrappers.sam import SAM
from nfopt.wrappers.skip import SkipNonFinite

# By config key, in the order in which a config applies them, outermost first.
WRAPPERS: dict[str, Any] = {
    cls.key: cls for cls in (SAM, SkipNonFinite, Accumulate, ClipGlobalNorm, EMA, Lookahead)
}
