"""Every test sees eight simulated CPU devices, unless the machine has accelerators."""

import collections
import gc
import importlib.util
import os
import shutil
from unittest import mock

import jax
import pytest
from hypothesis import HealthCheck, settings

from nfopt.rules.registry import RULES
from nfopt.schedules import SCHEDULES

collect_ignore = ["support/lion.py", "support/installed.py"]  # They stand for users' code.
pytest.register_assert_rewrite("tests.support")

jax.config.update("jax_num_cpu_devices", 8)

# Without a GPU, the CUDA plugin only loads, as a compiler, if JAX is told to run on the CPU.
if importlib.util.find_spec("jax_cuda13_plugin") and not shutil.which("nvidia-smi"):
    jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))

# Most of the suite's time goes into tracing and compiling tiny programs, and with these settings
# that is far quicker. Tests of temporary memory, and the main example, compile as users do.
gc.set_threshold(200_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
QUICK_FLAGS = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_llvm_disable_expensive_passes=true"
)
USUAL_OPTIONS = {"xla_backend_optimization_level": 3}
if jax.__version_info__ < (0, 11):  # JAX 0.12 lacks this flag, and XLA aborts on an unknown one.
    QUICK_FLAGS += " --xla_cpu_use_fusion_emitters=false"
    USUAL_OPTIONS["xla_cpu_use_fusion_emitters"] = True
if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = QUICK_FLAGS

# With only a thread for each simulated device, calls that queue behind a collective can take them
# all, and it never ends.
with mock.patch.dict(os.environ, PJRT_NPROC="24"):
    jax.devices()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is `sampled(n)`, all but each n-th case are exhaustive.

    Each such test of a module starts one case later, so that together they cover all the cases.
    """
    cases, tests = collections.Counter(), collections.defaultdict(dict)
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            start = tests[item.path].setdefault(item.function, len(tests[item.path]))
            if (cases[item.function] - start) % sampled.args[0]:
                item.add_marker("exhaustive")
            cases[item.function] += 1


@pytest.fixture
def strict():
    """Turns implicit dtype and rank promotion into errors."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def usual_compiler(monkeypatch):
    """Undoes the quick flags for new processes, and returns options for `compile` that do."""
    if os.environ.get("XLA_FLAGS") != QUICK_FLAGS:
        return {}
    monkeypatch.delenv("XLA_FLAGS")
    return dict(USUAL_OPTIONS)


@pytest.fixture
def forms():
    """What is traced under `forms("cuda")` or `forms("default")` takes the forms of that name."""

    def of(platform):
        def choose(*args, **by_platform):
            return by_platform.get(platform, by_platform["default"])(*args)

        return mock.patch("jax.lax.platform_dependent", choose)

    return of


@pytest.fixture
def own_registry():
    """Forgets the rules and schedules that a test registers."""
    with mock.patch.dict(RULES), mock.patch.dict(SCHEDULES):
        yield
