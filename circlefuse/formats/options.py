"""Between an operator's options table and the fields of its typed record."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from functools import cache, lru_cache
from typing import Any

from circlefuse import ops
from circlefuse.formats.dialect import CIRCLE, TFLITE, Dialect
from circlefuse.formats.wire import Union
from circlefuse.ir import INT32, INT64, DType, Op, Tensor, Wire

_PAIRS = {
    "stride": ("stride_h", "stride_w"),
    "dilation": ("dilation_h_factor", "dilation_w_factor"),
    "kernel": ("filter_height", "filter_width"),
}
_INDICES = frozenset([
    "axis", "begin", "block_shape", "crops", "end", "multiples", "output_shape", "paddings", "perm", "size", "sizes",
    "strides",
])  # fmt: skip
_RENAMED = {"activation": "fused_activation_function"}
_DERIVED = ("depth_multiplier", "values_count")  # records compute these from their operands

_TYPED: dict[str, type[Op]] = {
    cls.kind: cls for cls in vars(ops).values() if isinstance(cls, type) and issubclass(cls, Op) and cls.kind
}


def typed_op(kind: str, inputs: Sequence[Tensor | None], options: object, dialect: Dialect) -> Op | None:
    """The record for an operator, or None if it holds anything that the record does not."""
    cls = _TYPED.get(kind)
    if cls is None or cls is ops.Composite or (operands := _operands(cls, inputs)) is None:
        return None
    if options is None or (isinstance(options, Union) and options.fields is None):
        fields = _zeroed(cls, dialect)
    elif isinstance(options, Union) and options.fields is not None:
        if options.table != cls.options_table and (cls.options_table or options.fields):
            return None
        fields = options.fields
    else:
        return None
    values = _option_values(kind, tuple(fields.items()), dialect)
    return None if values is None else cls.of_operands(operands, values)


def options_of(op: Op) -> Union | None:
    """The options table of an op that a rule has made."""
    if op.options_table is None:
        return None
    if isinstance(op, ops.Reshape) and op.shape is not None and not op.new_shape:
        return None  # Intel's NPU plugin takes a table without a shape to mean a scalar
    derived = [(name, getattr(op, name)) for name in _DERIVED if hasattr(op, name)]
    return _options_table(op.options_table, (*zip(op.option_names, op.options, strict=True), *derived))


@lru_cache(maxsize=1024)
def _options_table(table: str, options: tuple[tuple[str, Any], ...]) -> Union:
    layout = (TFLITE if TFLITE.has_table(table) else CIRCLE).fields(table)
    fields = {name: value for name, value in _wire_fields(options) if name in layout and value != layout[name].default}
    return Union(table, fields)


def _wire_fields(options: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, value in options:
        if name in _PAIRS:
            yield from zip(_PAIRS[name], value, strict=True)
        else:
            yield _RENAMED.get(name, name), value.name if isinstance(value, Enum | DType) else value


def _operands(cls: type[Op], inputs: Sequence[Tensor | None]) -> tuple[Tensor | None, ...] | None:
    """One for each of the record's, or None if they do not fit."""
    if cls.is_variadic:
        return tuple(inputs) if inputs and None not in inputs else None
    missing = len(cls.operand_names) - len(inputs)
    operands = tuple(inputs) + (None,) * missing
    if missing < 0 or (None in operands and any(operands[index] is None for index in _required(cls.kind))):
        return None
    for index in _index_operands(cls.kind):
        if (operand := operands[index]) is not None and operand.type.dtype not in (INT32, INT64):
            return None
    return operands


@cache
def _index_operands(kind: str) -> list[int]:
    return [index for index, name in enumerate(_TYPED[kind].operand_names) if name in _INDICES]


@cache
def _required(kind: str) -> list[int]:
    cls = _TYPED[kind]
    types = {field.name: field.type for field in dataclasses.fields(cls)}
    return [index for index, name in enumerate(cls.operand_names) if isinstance(types[name], type)]


def _zeroed(cls: type[Op], dialect: Dialect) -> Wire:
    """Without a table, runtimes take zeros, not the schema's defaults."""
    layout = dialect.fields(cls.options_table).values() if cls.options_table else ()
    return {field.name: 0 for field in layout if field.kind == "scalar"}


@lru_cache(maxsize=1024)
def _option_values(kind: str, items: tuple[tuple[str, Any], ...], dialect: Dialect) -> tuple[Any, ...] | None:
    cls = _TYPED[kind]
    if cls.options_table is None:
        return ()
    layout = dialect.fields(cls.options_table)
    fields = {name: field.default for name, field in layout.items()} | dict(items)
    values: dict[str, Any] = {}
    for name, parse in _parsers(cls):
        if name in _PAIRS:
            values[name] = tuple(fields.pop(part) for part in _PAIRS[name])
        elif (value := parse(fields.pop(_RENAMED.get(name, name)))) is not None:
            values[name] = value
        else:
            return None
    unread = any(value != layout[name].default for name, value in fields.items() if name not in _DERIVED)
    return None if unread else tuple(values.values())


def _parsers(cls: type[Op]) -> list[tuple[str, Callable[[Any], Any]]]:
    return [(f.name, _parser(f.type)) for f in dataclasses.fields(cls) if f.name in cls.option_names]


def _parser(annotation: object) -> Callable[[Any], Any]:
    """Each gives None for a value that the record has no name for."""
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return annotation.__members__.get
    if annotation is DType:
        return lambda name: DType.named(name) if isinstance(name, str) else None
    return lambda value: () if value is None else value
