"""ONNX as a back end of the array namespace: each operation on a `Value` adds a node to a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto, defs, helper, numpy_helper, shape_inference

from ...core import hashing
from ...core.namespace import Namespace, back_end
from ...core.numerics import Array

OPSETS, IR_VERSION = {"": 18, "ai.onnx.ml": 2}, 8
ROWS = "rows"
"""The name of the first dimension, whose length is not known until the model runs."""

_END = np.iinfo(np.int64).max
_POWERS = np.arange(-126, 128)  # of two, in a float32
_UNPACKED_BITS = np.arange(64) ^ 7  # the order in which NumPy unpacks them


@dataclass
class Graph:
    """Nodes and constants. Their names have a prefix, so that another model can be joined on."""

    nodes: list[NodeProto] = field(default_factory=list)
    constants: dict[str, TensorProto] = field(default_factory=dict)

    def input(self, name: str, dtype: Any, columns: int | None) -> "Value":
        """A matrix, or with no `columns` a vector, that is given when the model runs."""
        shape: list[str | int] = [ROWS] if columns is None else [ROWS, columns]
        return Value(self, name, helper.make_tensor_type_proto(_onnx_type(dtype), shape))

    def constant(self, content: Any, dtype: Any = None) -> "Value":
        """A fixed array."""
        name = f"calibrant/constant{len(self.constants)}"
        self.constants[name] = tensor = numpy_helper.from_array(np.asarray(content, dtype), name)
        return Value(self, name, helper.make_tensor_type_proto(tensor.data_type, tensor.dims))

    def add(
        self, operator: str, inputs: Sequence["Value"], outputs: int = 1, **attributes: Any
    ) -> list["Value"]:
        """Add a node. ONNX infers the type and shape of its outputs, and refuses a mismatch."""
        names = [f"calibrant/{len(self.nodes)}.{number}" for number in range(outputs)]
        node = helper.make_node(operator, [v.name for v in inputs], names, names[0], **attributes)
        types = shape_inference.infer_node_outputs(
            defs.get_schema(operator, OPSETS[node.domain], node.domain),
            node,
            {value.name: value.type for value in inputs},
            {name: self.constants[name] for name in node.input if name in self.constants},
            opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        )
        self.nodes.append(node)
        return [Value(self, name, types[name]) for name in names]

    def prune(self, outputs: list[str]) -> None:
        """Drop the nodes and constants that no output needs, which a runtime would warn of."""
        needed = set(outputs)
        for node in reversed(self.nodes):
            needed.update(node.input if needed.intersection(node.output) else ())
        self.nodes = [node for node in self.nodes if needed.intersection(node.output)]
        self.constants = {name: one for name, one in self.constants.items() if name in needed}


def _onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _promoted(*operands: Any) -> list["Value"]:
    """Values, arrays and numbers as values of one type, by NumPy's rules."""
    graph = next(one.graph for one in operands if isinstance(one, Value))
    dtype = np.result_type(*(one.dtype if isinstance(one, Value) else one for one in operands))
    return [
        one.astype(dtype) if isinstance(one, Value) else graph.constant(one, dtype)
        for one in operands
    ]


def _binary(operator: str, reflected: bool = False) -> Callable[[Any, Any], "Value"]:
    def apply(one: Any, other: Any) -> "Value":
        left, right = _promoted(other, one) if reflected else _promoted(one, other)
        return left.op(operator, right)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph, with the part of NumPy's array interface that forward passes use."""

    graph: Graph
    name: str
    type: TypeProto

    __array_ufunc__ = None  # so that `array * value` comes here

    __add__, __radd__ = _binary("Add"), _binary("Add")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul")
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __eq__ = _binary("Equal")  # type: ignore[assignment]
    __or__, __xor__ = _binary("Or"), _binary("BitwiseXor")

    @property
    def onnx_type(self) -> int:
        return self.type.tensor_type.elem_type

    @property
    def dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.onnx_type)

    @property
    def shape(self) -> tuple[Any, ...]:
        """With `ROWS` for the length that is not known."""
        return tuple(size.dim_value or ROWS for size in self.type.tensor_type.shape.dim)

    def op(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        """Apply any operator, with this as its first input. The others may be constants."""
        inputs = [v if isinstance(v, Value) else self.graph.constant(v) for v in (self, *others)]
        return self.graph.add(operator, inputs, **attributes)[0]

    def astype(self, dtype: Any) -> "Value":
        return self if self.dtype == dtype else self.op("Cast", to=_onnx_type(dtype))

    def __and__(self, other: Any) -> "Value":
        return _binary("And" if self.dtype == bool else "BitwiseAnd")(self, other)

    def __ne__(self, other: Any) -> "Value":  # type: ignore[override]
        return ~(self == other)

    def __neg__(self) -> "Value":
        return self.op("Neg")

    def __invert__(self) -> "Value":
        return self.op("Not")

    def __abs__(self) -> "Value":
        return self.op("Abs")

    def __matmul__(self, matrix: Array) -> "Value":
        if matrix.ndim == 1:
            return (self @ matrix[:, None]).op("Squeeze", [1])
        return _binary("MatMul")(self, matrix)

    def __getitem__(self, key: Any) -> "Value":
        """By slices with no step, `None`, `...`, and a number or list of them on one axis."""
        value, axis = self, 0
        for part in key if isinstance(key, tuple) else (key,):
            if part is None:
                value = value.op("Unsqueeze", [axis])
            elif part is Ellipsis:
                axis = len(value.shape) - 1
            elif not isinstance(part, slice):
                value = value.op("Gather", np.asarray(part, np.int64), axis=axis)
                axis += np.ndim(part) - 1
            elif part != slice(None):
                end = _END if part.stop is None else part.stop
                value = value.op("Slice", [part.start or 0], [end], [axis])
            axis += 1
        return value

    def __bool__(self) -> bool:
        raise TypeError("A forward pass cannot branch on its data. Use `where`.")


class OnnxNamespace(Namespace):
    """The namespace's primitives as nodes, and a few more that only export needs."""

    maximum, minimum = staticmethod(_binary("Max")), staticmethod(_binary("Min"))

    def exp(self, values: Value) -> Value:
        return values.op("Exp")

    def log(self, values: Value) -> Value:
        return values.op("Log")

    def arcsinh(self, values: Value) -> Value:
        """Runtimes lack `Asinh` for float64."""
        return values.op("Sign") * self.log(abs(values) + (values * values + 1).op("Sqrt"))

    def isnan(self, values: Value) -> Value:
        return values.op("IsNaN")

    def logaddexp(self, one: Any, other: Any) -> Value:
        """ONNX has no `log1p`, so a small term stands for its own."""
        small = self.exp(-abs(one - other))
        return self.maximum(one, other) + self.where(small < 1e-8, small, self.log(1 + small))

    def where(self, condition: Any, yes: Any, no: Any) -> Value:
        if not isinstance(yes, Value) and not isinstance(no, Value):
            yes = condition.graph.constant(yes, np.result_type(yes, no))
        yes, no = _promoted(yes, no)
        if not isinstance(condition, Value):
            condition = yes.graph.constant(condition)
        return condition.op("Where", yes, no)

    def column_stack(self, parts: Sequence[Value]) -> Value:
        first, *rest = (part if part.shape[1:] else part[:, None] for part in parts)
        return first.op("Concat", *rest, axis=1)

    def asarray(self, array: Array) -> Array:
        """An operator turns it into a constant."""
        return array

    def take(self, table: Array, positions: Value) -> Value:
        return positions.graph.constant(table).op("Gather", positions.astype(np.int64))

    def searchsorted(self, edges: Array, values: Value) -> Value:
        """By bisection."""
        steps = len(edges).bit_length()
        padded = np.append(edges, np.full(2**steps - len(edges), np.inf))
        count = (values < -np.inf).astype(np.int64)
        for step in 2 ** np.arange(steps)[::-1]:
            count += (self.take(padded, count + (step - 1)) < values) * step
        return count

    def float64(self, values: Value) -> Value:
        return values.astype(np.float64)

    def full(self, like: Value, value: float) -> Value:
        fill = numpy_helper.from_array(np.array([value]))
        return like.op("Shape", end=1).op("ConstantOfShape", value=fill)

    def sum(self, values: Value) -> Value:
        """Booleans are counted."""
        values = values.astype(np.int64) if values.dtype == bool else values
        return values.op("ReduceSum", [len(values.shape) - 1], keepdims=0)

    def row_max(self, values: Value) -> Value:
        return values.op("ReduceMax", [1], keepdims=0)

    def row_min(self, values: Value) -> Value:
        return values.op("ReduceMin", [1], keepdims=0)

    def argmax(self, values: Value) -> Value:
        return values.op("ArgMax", axis=1, keepdims=0)

    def any(self, flags: Value) -> Value:
        """For each row."""
        return self.sum(flags) > 0

    def at_labels(self, values: Value, columns: Value) -> Value:
        return values.op("GatherElements", columns[:, None], axis=1)[:, 0]

    def top_k(self, values: Value, count: int) -> list[Value]:
        """Each row's `count` largest values in descending order, and their columns."""
        return values.graph.add("TopK", [values, values.graph.constant([count])], 2, axis=1)

    def descending(self, values: Value, count: int) -> Value:
        return self.top_k(values, min(count, values.shape[1]))[0]

    def free_energy(self, logits: Value, tau: float = 1.0) -> Value:
        """With the float32 roundings of `numerics.free_energy`."""
        top = self.row_max(narrow := logits.astype(np.float32))
        scaled = self.float64((narrow - top[:, None]) / np.float32(tau))
        return -top - tau * self.log(self.sum(self.exp(scaled)))

    def hashed_projection(self, categories: Value) -> Value:
        salts = hashing.scramble(np.arange(categories.shape[1])).view(np.int64)
        codes = _scramble(categories.astype(np.int64) ^ salts)
        bits = self.float64(_unsigned_shift(codes[..., None], _UNPACKED_BITS) & 1)
        return bits.op("ReduceSum", [1], keepdims=0)

    def uniform_of_rows(self, logits: Value, seed: int) -> Value:
        """`uniform(hash_rows(logits), seed)`: the number that breaks a row's ties."""
        multipliers = hashing.word_multipliers(logits.shape[1]).view(np.int64)
        hashes = _scramble(self._float32_bits(logits) @ multipliers)
        salted = _scramble(hashes ^ hashing.salt_of(seed).view(np.int64))
        return self.float64(_unsigned_shift(salted, 11)) / 2**53

    def _float32_bits(self, values: Value) -> Value:
        """ONNX cannot reinterpret a number's bits, so they are computed."""
        size = self.minimum(abs(values), 2.0**128)  # which has the bits of infinity
        power = self.searchsorted(2.0 ** _POWERS[1:], size)
        fraction = size * self.take(2.0 ** (23 - _POWERS), power)
        return (values < 0) * 2**31 + power * 2**23 + fraction.astype(np.int64)


def _scramble(keys: Value) -> Value:
    """`hashing.scramble` on signed integers, which more runtimes support, and which wrap alike."""
    mixed = keys + hashing.GOLDEN.view(np.int64)
    for shift, multiplier in hashing.MIXING:
        mixed = (mixed ^ _unsigned_shift(mixed, shift)) * multiplier.view(np.int64)
    return mixed


def _unsigned_shift(keys: Value, bits: Any) -> Value:
    """A logical shift to the right."""
    shifted = keys.astype(np.uint64).op("BitShift", np.asarray(bits, np.uint64), direction="RIGHT")
    return shifted.astype(np.int64)


xp = OnnxNamespace()
back_end.register(Value, lambda _: xp)
