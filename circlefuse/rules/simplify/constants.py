"""Ops that depend on no input."""

import contextlib
from collections.abc import Container, Sequence

import numpy as np

from circlefuse import ops
from circlefuse.analysis.evaluation import evaluate, is_exact
from circlefuse.analysis.groups import connected
from circlefuse.ir import (
    BOOL,
    FLOAT16,
    FLOAT32,
    Array,
    Const,
    Decline,
    Decode,
    Graph,
    Op,
    Tensor,
    TensorType,
    Value,
    constant,
    require,
)
from circlefuse.ir.encoding import quantize
from circlefuse.rewrite import Match, Replacement, rule
from circlefuse.rewrite.match import is_rewritable
from circlefuse.rules.common.reshaping import reshaped_constant

# What a result may add to the file: a few times what its op and tensors took, and enough for any shape.
_SPARE_BYTES = 1024
_MOST_ELEMENTS = 1 << 24
_TOO_LARGE = "the result would make the file larger"
# Kernels break a tie in different ways, and some multiply by the scale's rounded inverse.
_NEAR_TIE = 2.0**-22
_COPYING = (ops.Concatenation, ops.Pack, ops.Fill, ops.Select, ops.SelectV2)
_REAL_VALUED = (
    ops.Linear, ops.BatchMatMul, ops.Arithmetic, ops.SquaredDifference, ops.Unary, ops.Softmax, ops.Mean, ops.Sum,
    ops.Pool, ops.Resize,
)  # fmt: skip


def _reads_only_constants(op: Op, _: Graph) -> bool:
    for tensor in op.input_tensors:  # noqa: SIM110 - `all` takes twice as long, and this is asked of every op
        if not isinstance(tensor, Const):
            return False
    return True


@rule(exact=True, activation=True, when=_reads_only_constants)
def fold_constants(op: Op, m: Match) -> Replacement:
    """f(constants)  ⇒  a constant

    Float16 and quantized weights keep their encoding. A result that would make the file larger by
    more than 1 KiB stays an op, as does a division by zero or an integer overflow.
    """
    data = [constant(value) for value in op.data_operands]
    require(data)
    if isinstance(op, ops.Reshaping):
        return _folded(op, m)[0]  # it shares its operand's bytes
    room = _SPARE_BYTES + sum(_stored_bytes(const) for const in set(data) if _dies_with({op}, const, m))
    require(sum(type.size for type in op.types) <= room, _TOO_LARGE)
    results = _folded(op, m)
    require(not _widens(op, data, results[0]), "the weights would be widened")
    require(sum(map(_stored_bytes, results)) <= room, _TOO_LARGE)
    return dict(zip(op.outputs, results, strict=True))


@rule(exact=True, activation=True)
def fold_constant_subgraph(_: Op, m: Match, *, region: Sequence[Op] = ()) -> Replacement:
    """h(g(f(constants)))  ⇒  a constant

    For ops of which each would make the file larger, and all together do not, as when a position embedding is resized.
    They are folded up to the last one after which that holds.
    """
    require(len(region) > 1)
    values: dict[Tensor, Const] = {}  # those that an output or an op which stays would read
    done: dict[Op, None] = {}
    freed, best = 0, None
    for op in region:
        if (results := m.attempt(_folded_within_reason, op._renamed(values))) is None:
            continue
        done[op] = None
        values.update(zip(op.outputs, results, strict=True))
        for tensor in {*op.input_tensors, *op.outputs}:
            if _dies_with(done, tensor, m):
                freed += _stored_bytes(tensor) if isinstance(tensor, Const) else 0
                values.pop(tensor, None)
        if sum(map(_stored_bytes, values.values())) <= freed + _SPARE_BYTES:
            best = len(done), dict(values), m.exact
    require(done)
    if best is None:
        raise Decline(_TOO_LARGE)
    count, replacement, m.exact = best
    for op in list(done)[:count]:
        m.take(op)
    return replacement


@rule(exact=True, activation=True, when=_reads_only_constants)
def fold_refused_constants(op: Op, m: Match) -> Replacement:
    """f(constants), which the target refuses  ⇒  a constant

    The file may grow, by up to 2²⁴ elements for each op.
    """
    return dict(zip(op.outputs, _folded_within_reason(op, m), strict=True))


@rule(exact=True, when=lambda op, _: isinstance(op.condition, Const))
def fold_selected_elements(select: ops.Select | ops.SelectV2, m: Match) -> Const:
    """select(c, f(a), b), of constants  ⇒  a constant

    f is computed only where it is selected. Elsewhere it may be undefined, as is int(log(0)) in T5's position buckets.
    """
    shape, condition = select.type.shape, constant(select.condition)
    require(condition.type.shape == shape and not select.type.quant and not _reads_only_constants(select, m.graph))
    result = np.empty(shape, select.type.dtype.numpy)
    for branch, where in ((select.a, condition.raw), (select.b, ~condition.raw)):
        result[where] = _elements(branch, where, m).raw
    return Const.from_raw(result)


def constant_subgraphs(graph: Graph) -> list[list[Op]]:
    """The ops that depend on no input, grouped by the results and the large constants that they share."""
    members: dict[Op, None] = {}
    known: set[Tensor] = {tensor for tensor in graph.tensors() if isinstance(tensor, Const)}
    for op in graph.nodes():
        if known.issuperset(op.input_tensors) and is_rewritable(op) and not isinstance(op, Decode):
            members[op] = None
            known.update(op.outputs)
    return connected(members, lambda tensor: not isinstance(tensor, Const) or _stored_bytes(tensor) > _SPARE_BYTES)


def _folded_within_reason(op: Op, m: Match) -> Sequence[Const]:
    require(_reads_only_constants(op, m.graph) and all(type.is_static for type in op.types))
    require(sum(type.size for type in op.types) <= _MOST_ELEMENTS, f"the result of {op.name} is too large to store")
    return _folded(op, m)


def _folded(op: Op, m: Match) -> Sequence[Const]:
    """The results of an op on constants. Clears `m.exact` if a kernel could round them otherwise."""
    data = [constant(value) for value in op.data_operands]
    require(data)
    if isinstance(op, ops.Reshaping):
        require(not isinstance(op, ops.Reshape) or op.outputs[0] not in m.graph.exposed)  # an output needs an op
        return [reshaped_constant(data[0], op.type.shape)]
    if isinstance(op, ops.Movement) and not isinstance(op, ops.Pad | ops.PadV2):
        return _moved(op, data[0])
    if isinstance(op, ops.Quantize):
        return [_quantized(op, data[0], m)]
    if isinstance(op, ops.Dequantize):
        require(data[0].type.quant)
        return [data[0].decoded()]
    if op.type.quant is not None and isinstance(op, _REAL_VALUED):
        return [_quantized(op, _in_real_numbers(op, data, m), m)]
    if op.type.quant is not None and isinstance(op, _COPYING):
        copied = [const for const in data if const.type.dtype is not BOOL]
        require(all(const.type.quant == op.type.quant for const in copied) and not op.type.quant.per_channel)
        return [Const.from_raw(evaluate(op, [const.raw for const in data]), op.type.quant)]
    require(len(op.outputs) == 1 and not any(value.type.quant for value in (*data, *op.outputs)))
    return [_computed(op, data, m)]


def _elements(value: Value, where: Array, m: Match) -> Const:
    """Some elements of a chain of elementwise ops on constants, as a vector."""

    def picked(operand: Value) -> Const:
        return constant(operand).rearranged(lambda array: np.broadcast_to(array, where.shape)[where])

    chain = list(m.path(value, ops.Elementwise))
    require(not chain or all(isinstance(operand, Const) for operand in chain[-1].inputs))
    known: dict[Value, Const] = {}
    for op in map(m.take, reversed(chain)):
        operands = [known.get(operand) or picked(operand) for operand in op.data_operands]
        result = Tensor(op.type.with_shape(operands[0].type.shape), op.outputs[0].name)
        known[op.outputs[0]] = _folded(op._rewired(operands, (result,)), m)[0]
    return known.get(value) or picked(value)


def _stored_bytes(const: Const) -> int:
    return const.storage.type.nbytes


def _dies_with(readers: Container[Op], tensor: Tensor, m: Match) -> bool:
    if tensor in m.graph.exposed or not all(op in readers for op in m.readers(tensor)):
        return False
    source = tensor.source if isinstance(tensor, Const) else None
    return source is None or (m.is_private(source) and (source.source is None or m.is_private(source.source)))


def _widens(op: Op, data: Sequence[Const], result: Const) -> bool:
    stored = _largest(data).storage.type
    is_narrow = stored.quant is not None or (isinstance(op, ops.Cast) and stored.dtype is FLOAT16)
    return is_narrow and result.storage.type.quant is None and op.type.nbytes > stored.nbytes


def _largest(data: Sequence[Const]) -> Const:
    return max(data, key=lambda const: const.type.size)


def _moved(op: ops.Movement, const: Const) -> list[Const]:
    require(all(type.is_static for type in op.types))
    try:
        return [const.rearranged(move) for move in op.moves()]
    except (ValueError, IndexError):
        raise Decline(f"{op.name} is ill-formed") from None


def _in_real_numbers(op: Op, data: Sequence[Const], m: Match) -> Const:
    """The result of a quantized op before it is rounded, which its kernel only comes near."""
    require(all(const.type.quant for const in data))
    m.exact = False
    return Const(evaluate(op.typed(TensorType(op.type.shape)), [const.rounded_values for const in data]))


def _quantized(op: Op, const: Const, m: Match) -> Const:
    quant = op.type.quant
    if quant is None or not (op.type.is_real and const.type.is_real):
        raise Decline
    require(all(scale > 0 for scale in quant.scales), "a scale is zero or out of range")
    values = const.rounded_values
    require(np.isfinite(values).all(), "a constant is not finite")
    steps = values / quant.broadcast(values.ndim)[0]
    m.exact &= const.type.quant is None and bool(np.all(np.abs(steps % 1 - 0.5) > _NEAR_TIE * np.abs(steps)))
    return Const.from_raw(quantize(values, quant, op.type.dtype), quant)


def _computed(op: Op, data: Sequence[Const], m: Match) -> Const:
    values = evaluate(op, [const.raw for const in data])
    require(isinstance(op, _COPYING) or np.isfinite(values).all(), f"{op.name} is not finite")
    result = _stored_like(_largest(data), values)
    m.exact &= is_exact(op) and all(const.source is None for const in (*data, result))
    return result


def _stored_like(operand: Const, values: Array) -> Const:
    """Only large results are rounded to float16 again. A small one may be a shift that must cancel a large input."""
    is_narrow = operand.storage.type.dtype is FLOAT16 and operand.type.dtype is FLOAT32
    if is_narrow and values.dtype == np.float32 and values.nbytes > _SPARE_BYTES:
        with contextlib.suppress(Decline):  # it does not fit float16, and the size will tell if that matters
            return operand.with_values(values.astype(np.float64))
    return Const.from_raw(values)
