"""Writing an ONNX graph as arithmetic: each operation on a `Value` adds a node."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ...core.hashing import GOLDEN, MIXING, salt_of, word_multipliers
from ...core.numerics import WIDEST_GAP, Array

Operator = Callable[["Value", Any], "Value"]

_POWERS = np.arange(-126, 128)  # of two, in a float32


@dataclass
class Graph:
    """Nodes and constants. Their names have a prefix, so that another model can be joined on."""

    nodes: list[NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)

    def constant(self, content: Any, dtype: Any = np.float64) -> "Value":
        """A fixed array."""
        name, array = f"calibrant/constant{len(self.constants)}", np.asarray(content, dtype)
        self.constants.append(numpy_helper.from_array(array, name))
        return Value(self, name, array.dtype)

    def keep_only_what_makes(self, outputs: list[str]) -> None:
        """Drop the nodes and constants that nothing uses, which a runtime would warn of."""
        needed = set(outputs)
        for node in reversed(self.nodes):
            needed.update(node.input if needed.intersection(node.output) else ())
        self.nodes = [node for node in self.nodes if needed.intersection(node.output)]
        self.constants = [constant for constant in self.constants if constant.name in needed]


def _binary(operator: str, dtype: Any = None, reflected: bool = False) -> Operator:
    def apply(self: "Value", other: Any) -> "Value":
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        return left.op(operator, right, dtype=dtype)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor with a row for each example. One number a row is a column, so that it broadcasts."""

    graph: Graph
    name: str
    dtype: np.dtype[Any]

    __array_ufunc__ = None  # so that `array * value` comes here

    __add__, __radd__ = _binary("Add"), _binary("Add")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul")
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __matmul__, __xor__ = _binary("MatMul"), _binary("BitwiseXor")
    __and__, __or__ = _binary("And"), _binary("Or")
    __lt__, __le__ = _binary("Less", bool), _binary("LessOrEqual", bool)
    __gt__, __ge__ = _binary("Greater", bool), _binary("GreaterOrEqual", bool)
    equals, at_least, at_most = _binary("Equal", bool), _binary("Max"), _binary("Min")

    def __neg__(self) -> "Value":
        return self.op("Neg")

    def __invert__(self) -> "Value":
        return self.op("Not")

    def __abs__(self) -> "Value":
        return self.op("Abs")

    def __rshift__(self, bits: Any) -> "Value":
        return self.op("BitShift", self.like(bits), direction="RIGHT")

    def op(self, operator: str, *others: "Value", dtype: Any = None, **attributes: Any) -> "Value":
        """Apply any operator, with this as its first input."""
        name, inputs = f"calibrant/{len(self.graph.nodes)}", [v.name for v in (self, *others)]
        self.graph.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return Value(self.graph, name, self.dtype if dtype is None else np.dtype(dtype))

    def like(self, other: Any) -> "Value":
        """A constant of this one's type, or a value as it is."""
        return other if isinstance(other, Value) else self.graph.constant(other, self.dtype)

    def to(self, dtype: Any) -> "Value":
        """The same numbers in another type."""
        if self.dtype == dtype:
            return self
        return self.op("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def pick(self, yes: Any, no: Any) -> "Value":
        """`np.where`, with this as the condition. Two plain numbers are float64."""
        model = yes if isinstance(yes, Value) else no if isinstance(no, Value) else None
        yes = model.like(yes) if model else self.graph.constant(yes)
        return self.op("Where", yes, yes.like(no), dtype=yes.dtype)

    def is_nan(self) -> "Value":
        return self.op("IsNaN", dtype=bool)

    def exp(self) -> "Value":
        return self.op("Exp")

    def log(self) -> "Value":
        return self.op("Log")

    def clip(self, low: float, high: float) -> "Value":
        return self.at_least(low).at_most(high)

    def max(self) -> "Value":
        return self.op("ReduceMax", self._whole([1]))

    def min(self) -> "Value":
        return self.op("ReduceMin", self._whole([1]))

    def sum(self) -> "Value":
        return self.op("ReduceSum", self._whole([1]))

    def count(self) -> "Value":
        """How many of each row are true."""
        return self.to(np.int64).sum()

    def argmax(self) -> "Value":
        return self.op("ArgMax", dtype=np.int64, axis=1)

    def argmin(self) -> "Value":
        return self.op("ArgMin", dtype=np.int64, axis=1)

    def cumsum(self, exclusive: bool = False) -> "Value":
        return self.op("CumSum", self._whole(1), exclusive=int(exclusive))

    def columns(self, which: Any) -> "Value":
        """Some columns, by a list of their numbers."""
        return self.op("Gather", self._whole(list(which)), axis=1)

    def at(self, places: "Value") -> "Value":
        """From each row, the columns that its row of `places` names."""
        return self.op("GatherElements", places, axis=1)

    def look_up(self, table: Any, dtype: Any = np.float64) -> "Value":
        """A table's entries at these positions."""
        return self.graph.constant(table, dtype).op("Gather", self)

    def beside(self, *others: "Value") -> "Value":
        return self.op("Concat", *others, axis=1)

    def largest(self, count: int) -> tuple["Value", "Value"]:
        """Each row's `count` largest in descending order, and their columns."""
        values = self.op("TopK", self._whole([count]), axis=1)
        self.graph.nodes[-1].output.append(columns := f"{values.name}/columns")
        return values, Value(self.graph, columns, np.dtype(np.int64))

    def shaped(self, *shape: int) -> "Value":
        """In another shape, where 0 stands for the number of rows."""
        return self.op("Reshape", self._whole(shape))

    def flat(self) -> "Value":
        """A column as a vector."""
        return self.op("Squeeze", self._whole([1]))

    def _whole(self, numbers: Any) -> "Value":
        return self.graph.constant(numbers, np.int64)


def below_top(logits: Value) -> Value:
    """Each row with its largest moved to zero."""
    return logits - logits.max()


def softmax(logits: Value) -> Value:
    """By each row."""
    mass = below_top(logits).exp()
    return mass / mass.sum()


def log_softmax(logits: Value, temperature: float = 1.0) -> Value:
    """Of `logits / temperature`."""
    shifted = below_top(logits) / temperature
    return shifted - shifted.exp().sum().log()


def softplus(values: Value) -> Value:
    """`log(1 + exp(x))`, which keeps its precision far below zero."""
    small = (-abs(values)).exp()
    return values.at_least(0) + (small < 1e-8).pick(small, (1 + small).log())


def free_energy(logits: Value, tau: float = 1.0) -> Value:
    """With the roundings of float32 that NumPy's has."""
    scaled = (below_top(logits.to(np.float32)) / tau).to(np.float64)
    return -logits.max() - tau * scaled.exp().sum().log()


def largest(logits: Value, count: int) -> Value:
    """Each row's `count` largest logits, less the largest of all."""
    return below_top(logits.largest(count)[0]).at_least(-WIDEST_GAP)


def one_hot(columns: Value, count: int) -> Value:
    """Which of `count` columns is each row's own."""
    return columns.equals(np.arange(count))


def log_odds_of(logits: Value, is_own: Value) -> Value:
    """The log-odds of the class that `is_own` marks, against the rest."""
    shifted = below_top(logits).at_least(-1e30)
    others = is_own.pick(-np.inf, shifted)
    return is_own.pick(shifted, 0).sum() - others.max() - below_top(others).exp().sum().log()


def search_sorted(edges: Array, values: Value) -> Value:
    """How many of the sorted edges lie below each value, by bisection."""
    steps = len(edges).bit_length()
    padded = np.append(edges, np.full(2**steps - len(edges), np.inf))
    count = (values < -np.inf).to(np.int64)
    for step in 2 ** np.arange(steps)[::-1]:
        count += ((count + (step - 1)).look_up(padded) < values).to(np.int64) * step
    return count


def interpolate(values: Value, knots: Array, heights: Array) -> Value:
    """`np.interp`."""
    piece = search_sorted(knots[1:], values)
    slopes = np.append(np.diff(heights) / np.diff(knots), 0)
    along = values.clip(knots[0], knots[-1]) - piece.look_up(knots)
    return piece.look_up(slopes) * along + piece.look_up(heights)


def scramble(keys: Value) -> Value:
    """Of 64-bit integers. They are signed, which more runtimes allow, and wrap alike."""
    mixed = keys + GOLDEN.view(np.int64)
    for shift, multiplier in MIXING:
        mixed = (mixed ^ unsigned_shift(mixed, shift)) * multiplier.view(np.int64)
    return mixed


def unsigned_shift(keys: Value, bits: object) -> Value:
    """Right, with zeros coming in."""
    return (keys.to(np.uint64) >> bits).to(np.int64)


def uniform_of_rows(logits: Value, classes: int, seed: int) -> Value:
    """`uniform(hash_rows(logits), seed)`: the number that breaks a row's ties."""
    hashes = scramble(_float32_bits(logits) @ word_multipliers(classes).view(np.int64)[:, None])
    return (
        unsigned_shift(scramble(hashes ^ salt_of(seed).view(np.int64)), 11).to(np.float64) / 2**53
    )


def _float32_bits(values: Value) -> Value:
    """ONNX cannot reinterpret a number's bits, so they are worked out."""
    size = abs(values).at_most(2.0**128)  # which has the bits of infinity
    power = search_sorted(2.0 ** _POWERS[1:], size)
    fraction = size * power.look_up(2.0 ** (23 - _POWERS))
    return (values < 0).to(np.int64) * 2**31 + power * 2**23 + fraction.to(np.int64)
