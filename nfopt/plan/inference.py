"""Layouts from the params alone: from their names, their modules' types, and their siblings."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nfopt.arrays.layouts import Layout, Shape
from nfopt.plan.params import ParamTree
from nfopt.plan.readings import Need, Reading

_LAYER_STACK = "__layer_stack_"  # how the names of Haiku's unnamed stacks start
_WEIGHTS, _BIASES = {"w", "kernel", "weight", "weights"}, {"b", "bias", "biases"}
_GAINS = ("scale", "offset", "bias", "gain", "gamma", "beta")
_TABLES = ("embedding", "embeddings")


@dataclass(eq=False)
class _Array:
    """One parameter.

    Attributes:
        scope: Its modules' names, and then its own without the word for a weight or a bias.
        depth: How many of its first axes are known to be a stack's.
        typed: A layer's layout, if its module's type tells that.
        partner: A weight's bias, or a bias's weight.
    """

    name: str
    scope: tuple[str, ...]
    shape: Shape
    depth: int
    typed: str | None
    is_weight: bool
    is_bias: bool
    partner: "_Array | None" = None

    @property
    def layer(self) -> Shape:
        return self.shape[self.depth :]

    @property
    def is_gain(self) -> bool:
        """Whether its name says that it is a gain or a bias."""
        return self.name in _GAINS or (self.is_bias and self.partner is not None)


def infer(tree: ParamTree) -> dict[str, Reading]:
    """By path. What the tree leaves open has a doubt."""
    arrays = {path: _array(tree, path) for path in tree.shapes}
    for alike in _by_scope(arrays.values(), None):
        weights, biases = [x for x in alike if x.is_weight], [x for x in alike if x.is_bias]
        if len(weights) == len(biases) == 1:
            _pair(weights[0], biases[0])
    _find_stacks([x for x in arrays.values() if x.typed is None], level=0)
    doubts = dict(_signs([x for x in arrays.values() if x.typed is None and x.name not in _TABLES]))
    letters = {x: _letters(x) for x in arrays.values()}
    has_stacks = any(x.depth for x in letters) or bool(doubts)
    has_outputs_first = any(re.match("o+i", x or "") for x in letters.values())
    return {
        path: _reading(x, letters[x], doubts.get(x), has_stacks, has_outputs_first)
        for path, x in arrays.items()
    }


def _array(tree: ParamTree, path: str) -> _Array:
    *modules, name = re.split("[/.]", tree.unboxed.get(path, path))
    words, shape = re.findall(r"[a-z]+|[0-9]+", name.lower()), tree.shapes[path].shape
    is_weight = bool(_WEIGHTS.intersection(words))
    is_bias = not is_weight and bool(_BIASES.intersection(words))
    stem = [x for x in words if x not in (_WEIGHTS if is_weight else _BIASES)]
    typed = tree.typed.get(path)
    typed = typed if typed is not None and len(typed) <= len(shape) else None
    depth = min(path.count(_LAYER_STACK), len(shape)) if typed is None else len(shape) - len(typed)
    return _Array(name, (*modules, "_".join(stem)), shape, depth, typed, is_weight, is_bias)


def _pair(weight: _Array, bias: _Array) -> None:
    """A `weight` of its `bias`'s shape is a norm's gain, as PyTorch names those."""
    if math.prod(bias.shape) < math.prod(weight.shape) or len(bias.shape) < len(weight.shape):
        weight.partner, bias.partner = bias, weight
    elif weight.shape == bias.shape and bias.name in _GAINS:
        weight.name, weight.is_weight = "gain", False


def _by_scope(arrays: Iterable[_Array], end: int | None) -> Iterable[list[_Array]]:
    found = collections.defaultdict(list)
    for array in arrays:
        found[array.scope[:end]].append(array)
    return found.values()


def _long(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _beside_bias(w: _Array, b: _Array, skipped: int = 0) -> str | None:
    """The layout of one layer's weight, whose outputs are as many as its bias."""
    weight, bias = w.layer[skipped:], b.layer[skipped:]
    rank = len(weight)
    for outputs in range(1, rank):
        if _long(weight[-outputs:]) == _long(bias):
            return "i" * (rank - outputs) + "o" * outputs
    if w.name == "kernel":  # Flax's outputs come last.
        return None
    if rank > 1 and _long(bias) == _long(weight[:1]) and bias[:1] == weight[:1]:
        is_stack = len(bias) == rank - 1 > 1  # of layers with one output
        return None if is_stack else "o" + "i" * (rank - 1)
    is_transposed = rank > 2 and _long(bias) == weight[-2:-1]  # as Haiku's transposed kernels are
    return "i" * (rank - 2) + "oi" if is_transposed else None


def _fits_a_stack(weight: _Array, bias: _Array) -> bool:
    depths = range(1, min(len(weight.layer) - 1, len(bias.layer)))
    return any(weight.layer[:n] == bias.layer[:n] and _beside_bias(weight, bias, n) for n in depths)


def _find_stacks(arrays: Sequence[_Array], level: int) -> None:
    """Raises the depth of all arrays in each scope that is surely a stack, outermost first."""
    while _is_stack(arrays):
        for array in arrays:
            array.depth += 1
    for inner in _by_scope((x for x in arrays if len(x.scope) > level), level + 1):
        _find_stacks(inner, level + 1)


def _is_stack(arrays: Sequence[_Array]) -> bool:
    """Whether all have one first axis, and some gain or bias makes no sense without that."""
    weights = [x for x in arrays if x.is_weight]
    if (
        len({x.layer[:1] for x in arrays}) != 1
        or min((len(x.layer) for x in weights), default=0) < 3
    ):
        return False
    pairs = [(x, x.partner) for x in weights if x.partner]
    gains = [x.layer for x in arrays if x.is_gain and not x.partner]
    is_needed = any(len(_long(x)) > 1 for x in gains) or not all(_beside_bias(*x) for x in pairs)
    return is_needed and all(_fits_a_stack(*pair) for pair in pairs)


def _signs(arrays: Sequence[_Array]) -> Iterable[tuple[_Array, str]]:
    """The arrays that may have a stack's axis beyond their depth, and why."""
    unclear = [x for x in arrays if x.is_weight and x.partner and _is_unclear(x, x.partner)]
    for weight, bias in ((x, x.partner) for x in unclear if x.partner):
        sign = f"a bias {bias.shape} beside a weight {weight.shape} may be a stack's"
        yield from ((weight, sign), (bias, sign))
    lone = [x for x in arrays if not x.partner and len(_long(x.layer)) > 1]
    odd = {x.layer for x in lone if not (x.is_gain or _letters(x) or _in_haikus_order(x.layer))}
    pairs = {(shape[0], length) for shape in odd for length in shape[1:]}
    likely = {x.layer[0] for x in lone if x.layer in pairs}
    sure = {x.shape[0] for x in arrays if x.depth}
    for x in lone:
        if x.is_gain and (unclear or odd or sure):
            yield x, "a gain or bias with several axes may be a stack's"
        elif x.layer[0] in (likely if x.depth else likely | sure):
            yield x, "its first axis is as long as a stack's"


def _is_unclear(weight: _Array, bias: _Array) -> bool:
    is_one_layer = _beside_bias(weight, bias) and not _fits_a_stack(weight, bias)
    return len(_long(bias.layer)) > 1 and not is_one_layer


def _letters(x: _Array) -> str | None:
    """Those of one layer, if its type, name or bias tells them."""
    rank = len(x.layer)
    if x.typed is not None or x.is_gain:
        return "o" * rank if x.typed is None else x.typed
    haikus = re.match(rf"conv{rank - 2}_d(_transpose)?", "".join(x.scope[-2:]))
    if x.name == "w" and haikus:
        return "i" * (rank - 2) + ("oi" if haikus[1] else "io")
    letters = _beside_bias(x, x.partner) if x.partner else None
    return None if letters == "io" else letters  # A square weight fits either order.


def _in_haikus_order(shape: Shape) -> str | None:
    """Those of a vector, of a matrix, and of a kernel that is square or has a side of 1."""
    rank, window = len(shape), _long(shape[:-2])
    if len(_long(shape)) <= 1 and (rank in (1, 3) or shape[-2:-1] in ((), (1,))):
        return "o" * rank
    is_last = rank > 3 and window and 1 < shape[-1] == shape[-2] <= 7 < min(window)  # as in PyTorch
    is_kernel = rank > 3 and len(set(window)) <= 1 and not is_last
    return "i" * (rank - 1) + "o" if rank == 2 or is_kernel else None


def _reading(
    x: _Array, letters: str | None, sign: str | None, has_stacks: bool, has_outputs_first: bool
) -> Reading:
    def layout(layer: str) -> Layout:
        return Layout.of("s" * x.depth + layer, x.shape)

    if sign:
        guess = layout("so*" if x.is_gain else "si*o" if len(x.layer) > 1 else "o*")
        is_vector = True if x.is_gain else False if x.partner or len(x.layer) > 2 else None
        return Reading(guess, "tree", is_vector, suffices=Need.NOTHING, doubt=sign)
    if letters is not None:
        is_plain = not x.depth and x.typed is None and len(x.shape) < 2
        return Reading(
            layout(letters), "assumed" if is_plain else "tree", not layout(letters).is_matrix
        )
    usual = _in_haikus_order(x.layer)
    guess = layout("i*o" if usual is None else usual)
    found = Reading(guess, "tree" if x.depth else "assumed", not guess.is_matrix)
    if usual is None and has_stacks and not x.depth:
        return found._replace(suffices=Need.NOTHING, doubt="it may be a stack, as others are")
    has_order = len(x.layer) > 1 and _long(x.layer) and x.name not in _TABLES
    if has_outputs_first and has_order:
        return found._replace(suffices=Need.STACK, doubt="other weights have their outputs first")
    if usual is None:
        suffices = Need.STACK if x.depth else Need.ORDER
        return found._replace(suffices=suffices, doubt="its shape does not say what its axes mean")
    return found
