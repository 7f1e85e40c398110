"""Which modifiers a group has, and what they need of its rule."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from nfopt.errors import NfoptError, located
from nfopt.hypers import Hyper, Hypers, declared, is_schedule
from nfopt.modifiers import projection
from nfopt.rules.base import Buffers, Rule

FLAGS = ("cautious", "cautious_decay", "hyperball")
DECAY_RATE = "weight_decay_rate"
SHARE = Hyper(None, "[0, 1]", optional=True)  # its declaration


@dataclass(frozen=True, eq=False)
class Modifiers:
    cautious: bool = False
    cautious_decay: bool = False
    hyperball: bool = False
    weight_decay_rate: Any = None
    project: Any = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        for key in FLAGS:
            with located("", key):
                Hyper(kind="flag").check(key, given.get(key))
        with located("", DECAY_RATE):
            SHARE.check(DECAY_RATE, given.get(DECAY_RATE))
        with located("", "project"):
            project = projection.parse(given.get("project"))
        flags = {key: bool(given.get(key)) for key in FLAGS}
        return cls(**flags, weight_decay_rate=given.get(DECAY_RATE), project=project)

    def changes(self) -> dict[str, Any]:
        """Those that are on."""
        return {name: x for name, x in vars(self).items() if x is not None and x is not False}

    @property
    def over_layers(self) -> str | None:
        """The name of one that needs all of a layer at once, if one is on."""
        if projection.is_by_unit(self.project):
            return "project"
        return "hyperball" if self.hyperball else "cautious" if self.cautious else None

    def defaults(self, rule: type[Rule], given: Hypers, own: Hypers) -> dict[str, Any]:
        """What replaces the rule's default values: its decay, if a modifier takes that over."""
        name, has_rate = rule.decay_name, self.weight_decay_rate is not None
        if has_rate and self.hyperball:
            raise _no_decay("hyperball keeps each layer's norm", DECAY_RATE)
        is_off = DECAY_RATE in own and name not in given  # The rule's default does not come back.
        if not ((self.hyperball or has_rate or is_off) and name in declared(rule)):
            return {}
        decay = given.get(name)
        if is_schedule(decay) or isinstance(decay, jax.core.Tracer) or decay:
            if has_rate and name in own and DECAY_RATE not in own:
                raise _no_decay(f"It has its own {name}", DECAY_RATE)
            why = f"It decays by {DECAY_RATE}" if has_rate else "hyperball keeps each layer's norm"
            raise _no_decay(why, name)
        if has_rate and name in own and DECAY_RATE not in own:
            raise NfoptError(
                f"It switches {name} off, and still inherits {DECAY_RATE}. For no decay, set "
                f"{DECAY_RATE}: null in this group."
            )
        return {name: None if declared(rule)[name].optional else 0}

    def check(self, rule: Rule, buffers: Buffers) -> None:
        """Raises unless they can act on the rule, which has its values and has made `buffers`."""
        name = type(rule).__name__
        if rule.eval_offset:
            self.refuse_projection(name)
        for key in () if rule.has_direction() else (x for x in self.changes() if x != "project"):
            raise NfoptError(
                f"{key} changes a rule's direction, and {name} has none with these settings: it "
                "makes the new parameter itself. Remove it, or use a rule such as AdamW."
            )
        decays = getattr(rule, rule.decay_name, None) is not None
        if self.cautious_decay and decays and rule.decay_share(buffers, jnp.ones(())) is None:
            raise NfoptError(
                f"cautious_decay is for decoupled decay, and {name}'s {rule.decay_name} is part of "
                "its direction. Remove one, or use a rule such as AdamW."
            )

    def refuse_projection(self, rule_name: str) -> None:
        """For a schedule-free rule."""
        if self.project is not None:
            raise NfoptError(
                f"{rule_name} is schedule-free: its params and its average must move together, so "
                "it takes no project. Remove that, or use AdamW with an ema."
            )


def _no_decay(why: str, name: str) -> NfoptError:
    return NfoptError(
        f"{why}, so it takes no {name}. Remove that, or set {name}: null in this group."
    )


MODIFIER_KEYS = tuple(field.name for field in dataclasses.fields(Modifiers))
