"""The members of an optimizer that keep its states on the host, and change their form."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax

from nfopt.arrays import devices as device_axis
from nfopt.arrays.trees import RESERVED
from nfopt.compat.nfnets_states import upgrade_states
from nfopt.engine import forms, packing
from nfopt.engine.compiled import CompiledStep
from nfopt.engine.fresh import make_states
from nfopt.engine.packing import States
from nfopt.errors import NfoptError
from nfopt.plan.plan import Plan


class Holder:
    """A base of `Optimizer`, for loops that keep the states in the optimizer."""

    _nfopt_engine: CompiledStep
    _held: States | None
    _plugged_in = False

    @property
    def _plan(self) -> Plan:
        return engine_of(self).plan

    def states(self) -> States:
        """The held states. The first call makes them, laid out like their parameters."""
        if self._held is None:
            states = self._replicate(make_states(engine_of(self).spec))
            if isinstance(states[RESERVED]["count"], jax.core.Tracer):
                return states
            self._held = states
        if device_axis.is_deleted(self._held[RESERVED]["count"]):
            raise NfoptError(
                "The held states were donated to a step, which deleted them. Pass what the step "
                "returned to opt.plugin(states), or make fresh ones with opt.init(params)."
            )
        return self._held

    def plugin(self, states: States) -> None:
        """Checks the paths and shapes of `states` and holds them. They may have a device axis."""
        self._held, self._plugged_in = self._replicate(checked_states(self, states)), True

    def _replicate(self, states: States) -> States:
        replicas = self._plan.tree.replicas
        if replicas and not forms.device_axis(states):
            return device_axis.replicate(states, replicas)
        return states

    def broadcast(
        self, devices: Sequence[Any] | None = None, *, axis_name: Hashable = device_axis.AXIS_NAME
    ) -> States:
        """Gives the held states a leading axis over `devices`, for pmap, and returns them.

        States that have the axis already keep it. The arguments are those of `nfopt.broadcast`.
        """
        axis = forms.device_axis(self.states())
        if not axis or (devices is not None and axis != (len(devices),)):
            one = forms.first_replica(self.states(), self.states())
            self._held = device_axis.broadcast(one, devices, axis_name=axis_name)
        return self.states()

    def gather(self) -> States:
        """The held states unpacked and without a device axis. The holder stays as it is."""
        return packing.unpack(forms.first_replica(self.states(), self.states()))

    def pack(self, states: States) -> States:
        """The same states in fewer arrays, which takes less of the host's time at each call.

        The parameters' counts become one vector, and so do their other scalars. Every member that
        takes states takes packed ones, and `step` returns them packed. A train step packs its own.
        `unpack`, `gather` and checkpoints give the usual form.
        """
        return engine_of(self).spec.pack(checked_states(self, states))

    def unpack(self, states: States) -> States:
        """States in the usual form, whether or not they were packed."""
        return checked_states(self, packing.unpack(states))


def engine_of(opt: Holder) -> CompiledStep:
    """How other parts of nfopt reach an optimizer's plan, state spec and compiled step."""
    return opt._nfopt_engine


def checked_states(opt: Holder, states: States) -> States:
    """States that fit the optimizer, with or without a device axis. NFNets' are converted."""
    states = upgrade_states(engine_of(opt).spec, states)
    return engine_of(opt).spec.accept(states, forms.device_axis(states))
