"""From a manifest and a template to the arrays to read, and from those to what `restore` gives."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from nfopt.arrays.layouts import Layout, is_vector
from nfopt.checkpoints import arrays, changes, data, hosts, manifest, members, older, record
from nfopt.checkpoints.faults import DamageError
from nfopt.checkpoints.folder import Folder
from nfopt.checkpoints.manifest import Json
from nfopt.checkpoints.members import Member, Optimizers
from nfopt.checkpoints.template import Template, without_template
from nfopt.engine.needs import Needs
from nfopt.errors import NfoptError, brief, located, some
from nfopt.optimizers.holder import engine_of
from nfopt.plan.plan import Plan
from nfopt.plan.selectors import layouts_line

T = TypeVar("T")


def newest_sound(
    folder: Folder, read: Callable[[int], T], step: int | None = None
) -> tuple[T | None, dict[int, str]]:
    """What `read` gives for `step` or for the newest sound one, and reports on the damaged ones.

    `None` if there is no checkpoint. One that is pruned while it is read was not damaged.
    """
    reports: dict[int, str] = {}

    def next_to_try() -> int | None:
        if step is None:
            return folder.newest(but=reports)
        return None if reports else folder.require(step)

    while (number := hosts.first(next_to_try)) is not None:
        with located(folder.place(number)):
            try:
                return read(number), reports
            except DamageError as error:
                if hosts.first(folder.step_in, number) is not None:
                    reports[number] = f"{folder.place(number)} is damaged: {error}."
    if reports:
        fix = "Restore another step." if step is not None else "No sound checkpoint is left."
        raise NfoptError(f"{' '.join(reports.values())} {fix}")
    return None, {}


class Request:
    """What `restore` is asked for, known to fit one checkpoint.

    Attributes:
        entries: Those of the manifest's arrays that are to be read.
        shardings: As `Template`'s.
    """

    def __init__(self, like: Any, content: Json, opts: Optimizers, adopt: bool) -> None:
        self._saved, self._data = manifest.states_in(content), content.get("data", {})
        self._templates: list[tuple[Member, Template]] = []
        self._order = [*self._saved, *self._data]
        self._likes = dict.fromkeys(self._data)
        self.entries: list[Json] = content["arrays"]
        self.shardings: Json = {}
        self._by_name = {entry["name"]: entry for entry in self.entries}
        if like is not None:
            self._fit(like, opts, adopt)

    def fill(self, stored: Json) -> Any:
        """The result from its arrays by name, which it takes out of `stored`."""

        def load(array: Json, like: Any) -> Any:
            name = array["name"]
            return arrays.shaped_like(stored.pop(name), like, self._by_name[name]["key_impl"])

        found: dict[str | None, Any] = {
            name: data.decode(self._data[name], like, (name,), load)
            for name, like in self._likes.items()
        }
        for member, template in self._templates:
            with member.located():
                found[member.name] = template.fill(stored)
        for name in (name for name in self._order if name not in found):
            found[name] = without_template(self._saved[name], stored)
        return found[None] if None in found else {name: found[name] for name in self._order}

    def warn(self, place: str) -> None:
        for member, template in self._templates:
            template.warn(member.place_in(place))

    def _fit(self, like: Any, opts: Optimizers, adopt: bool) -> None:
        states, self._likes = members.split(like, opts)
        self._check_names([member.name for member in states])
        self._order = [None] if None in self._saved else list(like)
        self.entries = []
        for member in states:
            with member.located():
                template = _template(member, self._saved[member.name], adopt)
            self._templates.append((member, template))
            self.entries += template.entries
            self.shardings |= template.shardings
        for name, value in self._likes.items():
            for array, leaf in data.wanted(self._data[name], value, name, self._by_name).items():
                self.entries.append(self._by_name[array])
                if arrays.is_for_devices(leaf):
                    self.shardings[array] = arrays.read_sharding(leaf)

    def _check_names(self, states: list[str | None]) -> None:
        """Raises unless the checkpoint has all that the template names, and of that kind."""
        if None in self._saved:
            if states != [None]:
                raise NfoptError(
                    "It holds an nfopt.TrainState, and the template is a dict. Restore that state "
                    "on its own, and put it in the dict."
                )
            return
        held = f"the states {some(map(str, self._saved))} and the data {some(self._data)}"
        if states == [None]:
            raise NfoptError(f"It holds a dict, with {held}. Pass a dict as the template.")
        lacking = [f"state {brief(name)}" for name in states if name not in self._saved]
        lacking += [f"data {brief(name)}" for name in self._likes if name not in self._data]
        if lacking:
            raise NfoptError(
                f"It has no {lacking[0]}: it holds {held}. Give the template a TrainState for a "
                "state, and leave out what was not saved."
            )


def _template(member: Member, content: Json, adopt: bool) -> Template:
    like, opt = member.state, member.opt
    if like.opt_states is None:
        return Template(like, content, None)
    if opt is not None and not adopt:
        plan = engine_of(opt).plan
        saved, now = record.as_read_by(plan, content["optimizer"]), record.record(plan)
        old_way = _old_layouts(plan, content["optimizer"], changes.changed_paths(saved, now))
        if not old_way and (moved := older.moved_by_boxes(saved, now)):
            return Template(like, content, opt, moved)
        _check_optimizer(saved, now, old_way)
    return Template(like, content, member.optimizer("adopt") if adopt else None)


def _old_layouts(plan: Plan, saved: Json, changed: Collection[str]) -> str:
    """The line that reads the parameters as they were saved, if some changed by being read anew."""
    needs, shapes = Needs(plan), plan.tree.shapes

    def is_read_anew(path: str) -> bool:
        reading, letters, shape = (
            plan.readings[path],
            saved["layouts"].get(path),
            shapes[path].shape,
        )
        if reading.source == "layouts" or (letters and len(letters) != len(shape)):
            return False
        was_vector = is_vector(shape, Layout.of(letters, shape) if letters else None)
        return was_vector != reading.is_vector or not needs.steps_alike(path, letters)

    anew = {p: saved["layouts"].get(p) for p in shapes if p in changed and is_read_anew(p)}
    if anew and not (saved["layouts"] or plan.layout_globs):
        return 'layouts: {"*": null}'
    return layouts_line(anew, plan.tree) if anew else ""


def _check_optimizer(saved: Json, now: Json, old_layouts: str) -> None:
    if found := changes.differences(saved, now):
        more = f"; and {len(found) - 6} more" if len(found) > 6 else ""
        keep = f"To keep its reading of the axes, add {old_layouts}. " if old_layouts else ""
        raise NfoptError(
            f"It was saved with another optimizer: {'; '.join(found[:6])}{more}. {keep}If the "
            "change is meant, call restore(state, adopt=True), which keeps all that opt.adopt can."
        )
