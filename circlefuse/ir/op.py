"""The node of the graph. Typed ops are records in `circlefuse.ops`; the rest are `Opaque`."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

from circlefuse.ir.axis_map import AxisMap, AxisMove
from circlefuse.ir.const import Const
from circlefuse.ir.decline import Decline
from circlefuse.ir.origin import UNKNOWN, Origin
from circlefuse.ir.sealed import Sealed, assign, initialize
from circlefuse.ir.types import QUANTIZED_TYPES, Array, Quantization, TensorType
from circlefuse.ir.values import Tensor, Value, Wire

ILL_FORMED = (ValueError, IndexError, ArithmeticError)
"""What inference raises for operands that do not fit together."""

_T = TypeVar("_T")
_type_of: Callable[[Tensor], TensorType] = attrgetter("type")


class _Remembered(Generic[_T]):
    """`functools.cached_property`, without its lock and without making the op a dict of its own."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute
        self._name = compute.__name__

    def __get__(self, op: "Op", _: object = None) -> _T:
        if op is None:
            return self
        value = self._compute(op)
        initialize(op, self._name, value)
        return value


class Op(Value, Sealed):
    """An operator with its operands and options; never changed once it is in a graph.

    An op that has no `outputs` yet is an expression: it stands for its result, and its operands
    may be expressions too. `dataclasses.replace` makes such an op from any other.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    operand_names: ClassVar[tuple[str, ...]] = ()
    option_names: ClassVar[tuple[str, ...]] = ()
    options_table: ClassVar[str | None] = None
    is_variadic: ClassVar[bool] = False
    commutative: ClassVar[bool] = False
    """Its two operands can swap places. A NaN may then come out otherwise, unless the op is `Arithmetic`."""
    is_exact: ClassVar[bool] = False
    """It copies, or IEEE 754 fixes its result, so `evaluate` gives the very bits that any kernel does."""
    may_overflow: ClassVar[bool] = False
    """Integer operands can give a result that their type does not hold."""
    fixed_range: ClassVar[tuple[float, float] | None] = None
    """The range that quantized kernels demand of the result, if they do."""
    _get_inputs: ClassVar[Callable[["Op"], tuple[Value | None, ...]]]
    _get_options: ClassVar[Callable[["Op"], tuple[Any, ...]]]

    kind: str = ""
    """The operator's name in the formats, or `CUSTOM:` and its code."""
    has_effect: bool = False
    """Such an op is never absorbed, removed or reordered."""
    outputs: tuple[Tensor, ...] = ()
    origin: Origin = UNKNOWN
    version: int = 1
    _wire: Wire | None = None
    _is_cleared: bool = False
    """The engine has found that rules may see this op, and need not look again."""
    _types: tuple[TensorType, ...] | None = None
    _required_version: int | None = None
    """Remembered, since every back end and the writer ask for it."""

    @_Remembered
    def inputs(self) -> tuple[Value | None, ...]:
        """The operands in the formats' order; None where an optional one is left out."""
        return type(self)._get_inputs(self)

    @_Remembered
    def input_tensors(self) -> tuple[Tensor, ...]:
        return tuple([value for value in self.inputs if isinstance(value, Tensor)])

    @property
    def computed_tensors(self) -> list[Tensor]:
        """Those of its input tensors that are not constants."""
        return [tensor for tensor in self.input_tensors if not isinstance(tensor, Const)]

    @property
    def options(self) -> tuple[Any, ...]:
        return type(self)._get_options(self)

    @property
    def name(self) -> str:
        return (self.outputs[0].name if self.outputs else "") or self.kind

    @property
    def type(self) -> TensorType:
        return self.outputs[0].type if self.outputs else (self._types or self.types)[0]

    @property
    def types(self) -> tuple[TensorType, ...]:
        if outputs := self.outputs:
            return (outputs[0].type,) if len(outputs) == 1 else tuple(map(_type_of, outputs))
        if self._types is None:
            try:
                self._types = self.infer_all()
            except ILL_FORMED as error:  # the source may be to blame, where its dynamic shapes hid that
                raise Decline(f"the new {self.kind} would be ill-formed: {error}") from error
        return self._types

    @property
    def is_ranked(self) -> bool:
        """Whether the rank of every operand and result is known."""
        return all(tensor.type.ranked for tensor in (*self.input_tensors, *self.outputs))

    def infer(self) -> TensorType:
        """The result's type. Declines if it depends on run-time values; see also `ILL_FORMED`."""
        raise Decline(f"the result type of {self.kind} cannot be inferred")

    def infer_all(self) -> tuple[TensorType, ...]:
        return (self.infer(),)

    @property
    def data_operands(self) -> tuple[Value, ...]:
        """The operands whose elements flow into the result, as opposed to shapes, axes and indices."""
        return tuple(filter(None, self.inputs))

    def evaluate(self, *data: Array) -> Array:
        """The result, before any fused activation, from the elements of the `data_operands`. Declines if unknown."""
        raise Decline

    def axis_map(self) -> AxisMap:
        """What the op does along each axis. Declines if that is unknown, and the op then stays in its layout."""
        raise Decline

    def with_axes(self, operands: Sequence[Value], before: AxisMove, after: AxisMove) -> "Op":
        """The op on the operands of its `axis_map` moved as `before`, giving its results moved as `after`."""
        return self.with_inputs([*operands, *self.inputs[len(operands) :]])

    def definition(self) -> Value:
        """For an op that LiteRT lacks, what it computes in builtin ops."""
        raise NotImplementedError

    @property
    def has_definition(self) -> bool:
        return type(self).definition is not Op.definition

    def result(self, index: int) -> Value:
        """One result of an op that has several."""
        return self.outputs[index] if self.outputs else Result(self, index)

    def typed(self, *types: TensorType) -> Self:
        """The same expression with its result types given, as quantized arithmetic needs."""
        op = self.with_inputs(self.inputs)
        op._types = types
        return op

    def with_range(self, low: float, high: float) -> Self:
        """The same expression, with its result quantized to cover these real values if its operands are quantized."""
        dtype = self.type.dtype
        if dtype not in QUANTIZED_TYPES:
            return self
        return self.typed(*(type.with_quant(Quantization.covering(low, high, dtype)) for type in self.types))

    def with_inputs(self, inputs: Sequence[Value | None]) -> Self:
        """An expression that is this op, options and origin included, on other operands."""
        return self._rewired(inputs, ())

    def _rewired(self, inputs: Sequence[Value | None], outputs: tuple[Tensor, ...]) -> Self:
        op = self._of_operands(tuple(inputs), self.options)
        assign(op, kind=self.kind, origin=self.origin, version=self.version, outputs=outputs, _wire=self._wire)
        return op

    def _renamed(self, renames: Mapping[Tensor, Tensor]) -> Self:
        """The same placed op, reading and writing some other tensors."""
        inputs = [renames.get(value, value) if isinstance(value, Tensor) else value for value in self.inputs]
        return self._rewired(inputs, tuple([renames.get(tensor, tensor) for tensor in self.outputs]))

    @classmethod
    def _of_operands(cls, inputs: tuple[Value | None, ...], options: Sequence[Any]) -> Self:
        """Operands in the formats' order, and every option in that of `option_names`."""
        if len(inputs) != len(cls.operand_names) and not cls.is_variadic:
            raise ValueError(f"{cls.__name__} takes {len(cls.operand_names)} operands, not {len(inputs)}")
        op = cls(inputs, *options) if cls.is_variadic else cls(*inputs, *options)  # type: ignore[call-arg]
        initialize(op, "inputs", inputs)
        return op

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name!r}>"


class Result(Value):
    """One result of an expression."""

    __slots__ = ("index", "op")

    def __init__(self, op: Op, index: int) -> None:
        self.op = op
        self.index = index

    @property
    def type(self) -> TensorType:
        return self.op.types[self.index]


_OpT = TypeVar("_OpT", bound=Op)


@dataclass_transform(eq_default=False)
def record(kind: str = "", options_table: str | None = None) -> Callable[[type[_OpT]], type[_OpT]]:
    """Declare an op. Fields that hold values are its operands, and the others its options."""

    def declare(cls: type[_OpT]) -> type[_OpT]:
        if inspect.get_annotations(cls):  # most ops add no field, and dataclasses are slow to make
            # As a field, the origin is kept by `dataclasses.replace`.
            cls.__annotations__["origin"], cls.origin = Origin, dataclasses.field(default=UNKNOWN, kw_only=True)
            dataclasses.dataclass(eq=False, repr=False, frozen=True)(cls)
            del cls.__setattr__, cls.__delattr__  # those of `Sealed` serve
            fields = [field for field in dataclasses.fields(cls) if not field.kw_only]
            operands = [f for f in fields if f.type in _ONE_OPERAND or f.type in _MANY_OPERANDS]
            cls.operand_names = tuple(f.name for f in operands)
            cls.option_names = tuple(f.name for f in fields if f not in operands)
            cls.is_variadic = operands[0].type in _MANY_OPERANDS
            cls._get_inputs = attrgetter(*cls.operand_names) if cls.is_variadic else _tuple_of(cls.operand_names)
            cls._get_options = _tuple_of(cls.option_names)
        cls.kind = kind or cls.kind
        cls.options_table = options_table or cls.options_table
        return cls

    return declare


def _tuple_of(names: Sequence[str]) -> Callable[[Op], tuple[Any, ...]]:
    """`attrgetter` gives a tuple only for two names or more."""
    return attrgetter(*names) if len(names) > 1 else lambda op: tuple([getattr(op, name) for name in names])


_ONE_OPERAND = (Value, Value | None)
_MANY_OPERANDS = (tuple[Value, ...], tuple[Value | None, ...])


@record()
class Opaque(Op):
    """An op that no rule needs. Its options travel untouched in `wire`."""

    operands: tuple[Value | None, ...]
    kind: str
    has_effect: bool = False
    callees: tuple[tuple[int, str], ...] = ()
    """The index of each subgraph that it calls, and the option that names it."""


@record("DEQUANTIZE")
class Decode(Op):
    """A DEQUANTIZE or DENSIFY of a constant. It is storage, not computation: its result is a `Const`."""

    stored: Value
