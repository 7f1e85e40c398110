"""XLA's GPU compiler without a GPU, and what a program that it has compiled would cost.

It needs JAX's CUDA plugin and NVIDIA's assembler, ptxas: the dependency group `gpu-compiler`.
"""

import importlib.util
import math
import re
from collections import Counter
from typing import Any, NamedTuple

import jax
import numpy as np

# An H100 SXM, in XLA's GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
MISSING = "needs XLA's GPU compiler: use `uv run --isolated --group gpu-compiler`"

_NO_KERNEL = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|add-dependency|opt-barrier"
    r"|partition-id|replica-id|.*-done"
)
_COLLECTIVE = re.compile(r"all-(gather|reduce|to-all)|reduce-scatter|collective-permute")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?(?P<name>%\S+) = (?P<type>.+?) (?P<op>[a-z][a-z-]*)\((?P<inputs>[^()]*)\)"
    r"(?P<options>.*)"
)
_NAME = re.compile(r"%[\w.-]+")


def is_installed() -> bool:
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


def h100s(count: int = 1) -> list[Any]:
    """Devices that programs can be compiled for, and not run on."""
    # jax.experimental.topologies does this too, but first starts the CUDA back end.
    from jax._src import xla_bridge

    xla_bridge._discover_and_register_pjrt_plugins()
    describe = xla_bridge._topology_factories["cuda"]
    return describe(
        "h100", target_config=H100, topology=f"1x1x{count}"
    )._make_compile_only_devices()


def one_h100() -> jax.sharding.Sharding:
    return jax.sharding.make_single_device_sharding(h100s()[0])


def h100_mesh(count: int = 1) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(h100s(count)), ("data",))


def shapes_on(sharding: jax.sharding.Sharding, tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


class Cost(NamedTuple):
    """Of one run on one device.

    Attributes:
        traffic: The bytes of every kernel's inputs and outputs. An input counts even if it is
            still in the cache. Of a dynamic slice or its update, just the slice counts.
        peak: The bytes of the arguments, the results that replace none, and the temporaries.
        branches: Conditionals, and loops of unknown length. For each, the host waits for a flag.
    """

    traffic: int
    peak: int
    kernels: int
    collectives: int
    branches: int


def _computations(compiled: Any) -> dict[str, list[re.Match[str]]]:
    computations = {}
    for block in re.findall(r"^(?:ENTRY )?%\S+ \(.*?^}", compiled.as_text(), re.M | re.S):
        lines = map(_INSTRUCTION.match, block.splitlines()[1:])
        computations[block.split()[0]] = [line for line in lines if line]
    return computations


def products_in_loops(compiled: Any, trips: int) -> tuple[int, int]:
    """One device's multiplications in matrix products, and its collectives, in loops that long."""
    computations, total = _computations(compiled), Counter[str]()

    def add_up(computation: str, runs: int, is_inside: bool) -> None:
        types = {line["name"]: line["type"] for line in computations[computation]}
        for _, result, op, inputs, options in (x.groups() for x in computations[computation]):
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', options)
            count = int(known[1]) if known else 1
            for name in (x for x in _NAME.findall(options) if x in computations):
                add_up(name, runs * count, is_inside or (op == "while" and count == trips))
            summed = re.search(r'lhs_contracting_dim\w*(?:=\{|":\[")(\d+)', options)
            if is_inside and summed:
                left = _shape(types[_NAME.findall(inputs)[0]])
                total["products"] += runs * math.prod(_shape(result)) * left[int(summed[1])]
            total["collectives"] += is_inside and bool(_COLLECTIVE.match(op))

    add_up("ENTRY", 1, False)
    return total["products"], total["collectives"]


def _shape(hlo_type: str) -> list[int]:
    """Of the first array in it."""
    return list(map(int, re.findall(r"\d+", re.findall(r"\[([\d,]*)\]", hlo_type)[0])))


def cost(compiled: Any, busy: bool = True) -> Cost:
    """If `busy`, a conditional takes its dearest way and a loop of unknown length runs once.
    Otherwise it takes the cheapest, and the loop does not run."""
    computations = _computations(compiled)

    def add_up(computation: str) -> Counter[str]:
        total: Counter[str] = Counter()
        sizes = {line["name"]: _bytes(line["type"]) for line in computations[computation]}
        for line in computations[computation]:
            name, _, op, inputs, options = line.groups()
            inner = [
                add_up(x) for x in _NAME.findall(options) if op in _NESTING and x in computations
            ]
            if op == "conditional":
                total += (max if busy else min)(inner, key=lambda way: way["traffic"])
                total["branches"] += 1
            elif op == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', options)
                total = sum(inner * (int(known[1]) if known else busy), total)
                total["branches"] += not known
            elif inner:
                total += inner[0]
            elif _COLLECTIVE.match(op) and not op.endswith("-done"):
                total["collectives"] += 1
            elif not (_NO_KERNEL.fullmatch(op) or "AllocateBuffer" in options):
                total["kernels"] += 1
                fused = re.search(r"calls=(%[\w.-]+)", options) if op == "fusion" else None
                total["traffic"] += sum(sizes[x] for x in {name, *_NAME.findall(inputs)})
                total["traffic"] -= (
                    _untouched(computations[fused[1]]) if fused else _untouched([line], sizes)
                )
        return total

    total, memory = add_up("ENTRY"), compiled.memory_analysis()
    new = memory.output_size_in_bytes - memory.alias_size_in_bytes
    total["peak"] = memory.argument_size_in_bytes + new + memory.temp_size_in_bytes
    return Cost(*(total[field] for field in Cost._fields))


def _untouched(kernel: list[re.Match[str]], outside: dict[str, int] | None = None) -> int:
    """The bytes of its inputs and outputs that lie outside the slices which it reads or updates."""
    sizes = (outside or {}) | {line["name"]: _bytes(line["type"]) for line in kernel}
    source = {name: name for name in outside or ()}  # the input that each array is, as it lies
    touched: Counter[str] = Counter()
    unwritten = 0
    for name, _, op, inputs, _ in (line.groups() for line in kernel):
        operands = _NAME.findall(inputs)
        if op == "parameter" or (op == "bitcast" and operands[0] in source):
            source[name] = source[operands[0]] if operands else name
            continue
        for i, operand in ((i, source[x]) for i, x in enumerate(operands) if x in source):
            if (op, i) == ("dynamic-update-slice", 0):
                unwritten += sizes[name] - sizes[operands[1]]
                touched[operand] += 0
            else:
                touched[operand] += sizes[name if (op, i) == ("dynamic-slice", 0) else operand]
    return unwritten + sum(max(sizes[x] - size, 0) for x, size in touched.items())


_NESTING = ("conditional", "while", "call", "async-start")


def _bytes(hlo_type: str) -> int:
    """Of a type such as `f32[8,4]{1,0}`, or of a tuple of them."""
    return sum(
        max(int(bits or 8) // 8, 1) * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in re.findall(r"\b(?:pred|(?:bf|[fsuc])(\d+))\[([\d,]*)\]", hlo_type)
    )
