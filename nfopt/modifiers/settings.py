"""Which modifiers a group has, and what they need of its rule."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from nfopt.errors import NfoptError, located
from nfopt.hypers import Hyper, Hypers, declared, is_schedule
from nfopt.rules.base import Buffers, Rule


@dataclass(frozen=True)
class Modifiers:
    cautious: bool = False
    cautious_decay: bool = False
    hyperball: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        for key in MODIFIER_KEYS:
            with located("", key):
                Hyper(kind="flag").check(key, given.get(key))
        return cls(*(bool(given.get(key)) for key in MODIFIER_KEYS))

    def changes(self) -> dict[str, bool]:
        """Those that are on."""
        return {name: True for name, is_on in vars(self).items() if is_on}

    @property
    def over_layers(self) -> str | None:
        """The name of one that needs all of a layer at once, if one is on."""
        return "hyperball" if self.hyperball else "cautious" if self.cautious else None

    def defaults(self, rule: type[Rule], given: Hypers) -> dict[str, Any]:
        """What replaces the rule's default values: on a hyperball, there is no decay."""
        name = rule.decay_name
        if not (self.hyperball and name in declared(rule)):
            return {}
        decay = given.get(name)
        if is_schedule(decay) or isinstance(decay, jax.core.Tracer) or decay:
            raise NfoptError(
                f"hyperball keeps each layer's norm, so it takes no {name}. Remove that, or set "
                f"{name}: null in this group."
            )
        return {name: None if declared(rule)[name].optional else 0}

    def check(self, rule: Rule, buffers: Buffers) -> None:
        """Raises unless they can act on the rule, which has its values and has made `buffers`."""
        name = type(rule).__name__
        for key in () if rule.has_direction() else self.changes():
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


MODIFIER_KEYS = tuple(field.name for field in dataclasses.fields(Modifiers))
