"""What is really known of each tensor's shape.

Runtimes recompute the shape of every result, so files get away with stored shapes that are
missing, stale, or static where the truth is dynamic. Rules must not believe those.
"""

from circlefuse.ir import DYNAMIC, Const, Decline, Op, Tensor, TensorType
from circlefuse.ir.op import ILL_FORMED
from circlefuse.ir.sealed import assign
from circlefuse.ir.types import may_be_equal
from circlefuse.ops.effects import is_sized_by_data, keeps_shape


def settle_types(op: Op) -> bool:
    """Replace the stored types of a newly read op's results by what follows from its operands.

    Returns False for an ill-formed op, about which nothing is then known.
    """
    try:
        inferred = inferred_types(op)
    except ILL_FORMED:
        for tensor in op.outputs:
            assign(tensor, type=tensor.type._unranked())
        return False
    for index, tensor in enumerate(op.outputs):
        if inferred is None:
            assign(tensor, type=_believed(tensor, op))
        elif inferred[index].shape != tensor.type.shape or not tensor.type.ranked:
            is_trusted = _is_vouched_for(tensor) and not _is_outdated(op)
            assign(tensor, type=sharpened(inferred[index], tensor.type if is_trusted else tensor.type._unranked()))
    return True


def refined_types(op: Op) -> tuple[TensorType, ...]:
    """An op's result types, with whatever more follows from its operands now that rewrites have made those known."""
    try:
        inferred = None if all(type.is_static for type in op.types) else inferred_types(op)
    except ILL_FORMED:
        inferred = None
    return tuple(
        sharpened(new, old) if new is not old and (not old.ranked or may_be_equal(new.shape, old.shape)) else old
        for new, old in zip(inferred or op.types, op.types, strict=True)
    )


def inferred_types(op: Op) -> tuple[TensorType, ...] | None:
    """One type for each result, or None if they cannot be known. See also `ILL_FORMED`."""
    for tensor in op.input_tensors:
        if not tensor.type.ranked:
            return None
    try:
        inferred = (op.input_tensors[0].type,) if keeps_shape(op.kind) else op.infer_all()
    except Decline:
        return None
    for type, tensor in zip(inferred, op.outputs, strict=True):
        if type is not tensor.type and min(type.shape, default=0) < DYNAMIC:
            raise ValueError("its result would have a negative size")
    return inferred


def sharpened(known: TensorType, declared: TensorType) -> TensorType:
    """Add what is declared to what is known, unless it contradicts that."""
    if not known.ranked:
        return declared
    if declared.ranked and may_be_equal(known.shape, declared.shape):
        return declared.with_shape(tuple(map(max, known.shape, declared.shape)))
    return declared.with_shape(known.shape)


def _is_vouched_for(tensor: Tensor) -> bool:
    """A converter that writes a shape signature knows which dimensions are dynamic."""
    return tensor._wire is not None and bool(tensor._wire.get("shape_signature"))


def _is_outdated(op: Op) -> bool:
    """Whether the file stored this op's results for other operands, as when someone has edited an input's shape."""
    return any(map(_belies_its_file, op.input_tensors))


def _belies_its_file(tensor: Tensor) -> bool:
    wire, type = tensor._wire or {}, tensor.type
    stored = wire.get("shape_signature") or wire.get("shape")
    if not stored or not type.ranked or isinstance(tensor, Const):
        return False
    return len(stored) != type.rank or any(a not in (b, DYNAMIC) for a, b in zip(stored, type.shape, strict=True))


def _believed(tensor: Tensor, op: Op) -> TensorType:
    """The stored type of a result that cannot be inferred, as far as it can be trusted."""
    stored = tensor.type
    if isinstance(tensor, Const):
        return stored
    if stored.shape and _is_outdated(op):
        return stored.with_shape((DYNAMIC,) * stored.rank)
    if _is_vouched_for(tensor):
        return stored
    operands = op.computed_tensors
    has_rank = tensor._wire is not None and tensor._wire.get("has_rank")
    if (
        not stored.shape
        and not has_rank
        and (op.has_effect or any(t.type.shape or not t.type.ranked for t in operands))
    ):
        return stored._unranked()
    sized_by_data = is_sized_by_data(op.kind) and operands
    if has_rank or (not sized_by_data and all(operand.type.is_static for operand in operands)):
        return stored
    return stored.with_shape((DYNAMIC,) * stored.rank)
