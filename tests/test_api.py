"""What `nfopt` exports. `test_generated.py` holds the names and signatures to `data/api.txt`."""

import ast
import inspect

import pytest

import nfopt
from nfopt.rules.registry import RULES
from nfopt.schedules import SCHEDULES
from nfopt.wrappers.base import WRAPPERS
from tests.support.paths import DATA


def test_every_public_name_is_exported_and_documented():
    public = {n for n, x in vars(nfopt).items() if not (n.startswith("_") or inspect.ismodule(x))}
    assert public == set(nfopt.__all__)
    assert [name for name in public if not getattr(nfopt, name).__doc__] == []


def test_every_rule_wrapper_and_schedule_is_exported_and_has_a_doctest():
    classes = [*RULES.values(), *WRAPPERS.values()]
    assert {cls.__name__ for cls in classes} | SCHEDULES.keys() <= set(nfopt.__all__)
    assert [cls.__name__ for cls in classes if ">>> " not in cls.__doc__] == []


def arguments(line):
    """Of a call in `api.txt`: those that go by position, in order, and every one's default."""
    given = ast.parse(f"def f({line.partition('(')[2]}: ...").body[0].args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults + given.kw_defaults
    named = zip(given.args + given.kwonlyargs, defaults, strict=True)
    return [x.arg for x in given.args], {
        x.arg: default and ast.unparse(default) for x, default in named
    }


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_releases_api_has_only_gained_names_and_optional_arguments(release):
    now = (DATA / "api.txt").read_text().splitlines()
    calls = {line.partition("(")[0]: line for line in now}
    for line in set((DATA / f"release_{release}" / "api.txt").read_text().splitlines()) - set(now):
        (order, old), (new_order, new) = map(arguments, (line, calls[line.partition("(")[0]]))
        assert (new_order[: len(order)], {name: new[name] for name in old}) == (order, old)
        assert all(new[name] for name in new.keys() - old.keys()), line
