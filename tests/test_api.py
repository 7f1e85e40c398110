"""What `nfopt` exports. `test_generated.py` holds the names and signatures to `data/api.txt`."""

import inspect

import nfopt
from nfopt.rules.registry import RULES
from nfopt.schedules import SCHEDULES
from nfopt.wrappers.base import WRAPPERS


def test_every_public_name_is_exported_and_documented():
    public = {n for n, x in vars(nfopt).items() if not (n.startswith("_") or inspect.ismodule(x))}
    assert public == set(nfopt.__all__)
    assert [name for name in public if not getattr(nfopt, name).__doc__] == []


def test_every_rule_wrapper_and_schedule_is_exported_and_has_a_doctest():
    classes = [*RULES.values(), *WRAPPERS.values()]
    assert {cls.__name__ for cls in classes} | SCHEDULES.keys() <= set(nfopt.__all__)
    assert [cls.__name__ for cls in classes if ">>> " not in cls.__doc__] == []
