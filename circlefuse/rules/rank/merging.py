"""One op of high rank, done at rank 4.

A reshape keeps the elements in order, so any shape can hold a tensor. Here a value of high rank is the reshape of one
of low rank, and the next op reads through it. Such a reshape is built only where the region ends.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from circlefuse import ops
from circlefuse.ir import DYNAMIC, FLOAT32, AxisMove, Const, Decline, Op, Shape, Tensor, Use, Value, constant, require
from circlefuse.ops.axes import at_rank, product, with_dim
from circlefuse.ops.movement import like
from circlefuse.rules.common.padding import padded
from circlefuse.rules.common.reshaping import PORTABLE_RANK, has_known_shape, in_shape, tiled
from circlefuse.rules.common.selections import Selection, Slicing, selection, whole_spans
from circlefuse.rules.rank.transposition import Transposition

_HIGHEST_RANK = 12  # the search for a transpose's steps grows with the cube of the rank


def has_high_rank(subject: Op | Tensor) -> bool:
    if isinstance(subject, Tensor):
        return subject.type.rank > PORTABLE_RANK
    return any(tensor.type.rank > PORTABLE_RANK for tensor in (*subject.outputs, *subject.input_tensors))


def is_lowerable(op: Op) -> bool:
    """Whether `at_low_rank` knows the kind of op. It may still decline."""
    return isinstance(op, ops.BroadcastTo | Slicing) or type(op).axis_map is not Op.axis_map


def at_low_rank(op: Op) -> list[Value]:
    """The results of `op`, each in its own shape, from ops of rank 4 at most."""
    types = (*op.types, *(value.type for value in op.data_operands))
    require(all(type.rank <= _HIGHEST_RANK and type.shape.count(DYNAMIC) <= 1 and type.size for type in types))
    require(not any(type.quant and type.quant.per_channel for type in op.types))
    require(not isinstance(op, ops.Movement) or all(type.quant == op.x.type.quant for type in op.types))
    return [_reshaped(value, type.shape) for value, type in zip(_in_any_shape(op), op.types, strict=True)]


def with_batch_as_rows(op: ops.BatchMatMul) -> ops.BatchMatMul:
    """The product with both operands of one rank. The last batch axes that only the left one has become its rows."""
    rank = op.type.rank
    a, b = (at_rank(operand.type.shape, rank) for operand in (op.a, op.b))
    for axis in reversed(range(rank - 2)):
        if b[axis] != 1 or op.adj_x:
            break
        a = with_dim(with_dim(a, rank - 2, product((a[axis], a[-2]))), axis, 1)
    folded = replace(op, a=_reshaped(op.a, a), b=_reshaped(op.b, b))
    return folded.typed(op.type.with_shape(folded.type.shape))


def _lowered(op: Op) -> Value:
    return at_low_rank(op)[0]


def _reshaped(x: Value, shape: Shape) -> Value:
    return in_shape(x.x if isinstance(x, ops.Reshape) else x, shape)


def _in_any_shape(op: Op) -> list[Value]:
    match op:
        case ops.Reshaping():
            require(has_known_shape(op) and all(isinstance(value, Const | None) for value in op.inputs[1:]))
            return [op.x]
        case ops.Transpose():
            return [_transposed(op)]
        case ops.BroadcastTo():
            return [_broadcast(op.x, op.type.shape)]
        case ops.Pack():
            shape = with_dim(op.type.shape, op.joined_axis, 1)
            parts = tuple(_reshaped(part, shape) for part in op.parts)
            return [_lowered(ops.Concatenation(parts, op.joined_axis).typed(op.type))]
        case ops.Gather():
            return [_gathered(op)]
        case ops.GatherNd():
            return [_gathered_by_tuples(op)]
        case ops.Slice() | ops.StridedSlice():
            return [_selected(selection(op))]
        case ops.FullyConnected() if not op.keep_num_dims:
            return [replace(op, x=_reshaped(op.x, (op.type.shape[0], op.weights.type.shape[1]))).typed(op.type)]
        case ops.BatchMatMul():
            return _merged(with_batch_as_rows(op))
        case ops.Conv3D():
            return [_by_frames(op)]
    return _merged(op)


@dataclass(frozen=True)
class _Merged(AxisMove):
    """Runs of neighbouring axes, each as one axis. Run i holds the axes from bounds[i] up to bounds[i + 1]."""

    bounds: Shape

    @classmethod
    def of(cls, shapes: Sequence[Shape], uses: Sequence[Use | None]) -> "_Merged":
        """Merges just enough for rank 4, if it can, and spares the batch and the channels as long as it can.

        Axes merge if the op keeps both or reduces both, and each tensor has either both or neither.
        A kept axis that is 1 in every tensor merges with any.
        """
        rank = len(uses)
        sizes = list(zip(*(at_rank(shape, rank) for shape in shapes), strict=True))
        longer = [axis for axis in range(rank) if set(sizes[axis]) != {1} or uses[axis] is not Use.KEPT]

        def are_alike(a: int, b: int) -> bool:
            same_use = uses[a] is uses[b] and uses[a] in (Use.KEPT, Use.REDUCED)
            same_tensors = all((m == 1) == (n == 1) for m, n in zip(sizes[a], sizes[b], strict=True))
            return same_use and same_tensors and DYNAMIC not in (*sizes[a], *sizes[b])

        alike = [b for a, b in pairwise(longer) if are_alike(a, b)]
        units = [axis for axis in range(1, rank) if axis not in longer or axis == longer[0]]
        dispensable = sorted([*units, *alike], key=lambda bound: (bound == 1, bound not in units, bound))
        dropped = dispensable[: max(rank - PORTABLE_RANK, 0)]
        return cls(tuple(bound for bound in range(rank + 1) if bound not in dropped))

    @property
    def fits(self) -> bool:
        return len(self.bounds) - 1 <= PORTABLE_RANK

    def shape(self, shape: Shape) -> Shape:
        return tuple(product(at_rank(shape, self.bounds[-1])[start:end]) for start, end in pairwise(self.bounds))

    def axes(self, axes: Shape) -> Shape:
        runs = enumerate(pairwise(self.bounds))
        return tuple(run for run, (start, end) in runs if any(start <= axis < end for axis in axes))

    def convert(self, x: Value) -> Value:
        return x if isinstance(x, Const) and not x.type.rank else _reshaped(x, self.shape(x.type.shape))


def _merged(op: Op) -> list[Value]:
    """Any op that says what it does along each axis."""
    axes = op.axis_map()
    uses: list[Use | None] = [None] * axes.rank
    for axis in axes.axes:
        if len(axis.operands) == 1:
            uses[axis.operands[0]] = axis.use if axis.pinned_at is None else None
    move = _Merged.of([operand.type.shape for operand in axes.operands], uses)
    if not move.fits:
        return [_lowered(_in_two_steps(op))]
    moved = op.with_axes([move.convert(operand) for operand in axes.operands], move, move)
    shapes = [move.shape(type.shape) for type in op.types] if axes.keeps_axes else [type.shape for type in moved.types]
    moved = moved.typed(*(type.with_shape(shape) for type, shape in zip(op.types, shapes, strict=True)))
    return [moved] if len(op.types) == 1 else [moved.result(index) for index in range(len(op.types))]


def _in_two_steps(op: Op) -> Op:
    """For an op that treats too many axes differently: the rest of it, after a step that does a part."""
    match op:
        case ops.Tile() | ops.Padded():
            numbers = op.inputs[1]
            assert isinstance(numbers, Const)
            last = max(op.repeated_axes if isinstance(op, ops.Tile) else op.padded_axes)
            first, rest = np.full_like(numbers.raw, isinstance(op, ops.Tile)), numbers.raw.copy()
            first[last], rest[last] = rest[last].copy(), first[last].copy()
            x = _lowered(op.with_inputs([op.x, Const(first), *op.inputs[2:]]))
            return op.with_inputs([x, Const(rest), *op.inputs[2:]])
        case ops.Reduction() if len(op.axes) > 1 and not (op.is_exact or op.type.dtype is FLOAT32):
            # A partial result would be rounded, so the reduced axes come together instead.
            kept = tuple(axis for axis in range(op.x.type.rank) if axis not in op.axes)
            require(kept != tuple(range(len(kept))))
            x = _lowered(ops.Transpose(op.x, ops.vector((*kept, *op.axes))))
            joint = replace(op, x=x, axis=like(op.axis, tuple(range(len(kept), x.type.rank))))
            return joint.typed(op.type.with_shape(joint.type.shape))
        case ops.Reduction() if len(op.axes) > 1:
            x = _lowered(replace(op, axis=like(op.axis, op.axes[-1:]), keep_dims=True))
            others = replace(op, x=x, axis=like(op.axis, op.axes[:-1]))
            return others.typed(op.type.with_shape(others.type.shape))
        case ops.Elementwise():
            partial = [operand for operand in op.data_operands if 1 < operand.type.size < op.type.size]
            require(partial)
            whole = _broadcast(partial[0], op.type.shape)
            return op.with_inputs([whole if value is partial[0] else value for value in op.inputs]).typed(op.type)
    raise Decline


def _transposed(op: ops.Transpose) -> Value:
    x = op.x
    for shape, permutation in Transposition(op.x.type.shape, op.permutation).steps():
        # GPUs read the first axis as the batch, and do best with one of 1.
        spare = PORTABLE_RANK - len(shape)
        widened = (*range(spare), *(axis + spare for axis in permutation))
        x = replace(op, x=_reshaped(x, at_rank(shape, PORTABLE_RANK)), perm=ops.vector(widened))
    return x


def _broadcast(x: Value, shape: Shape) -> Value:
    copies = tiled(_reshaped(x, at_rank(x.type.shape, len(shape))), shape)
    return _lowered(copies) if isinstance(copies, ops.Tile) and x.type.size < product(shape) else copies


def _by_frames(conv: ops.Conv3D) -> Value:
    """The frames under the filter lie side by side in the channels, and each place in depth is one of the batch."""
    weights, (along, *_) = constant(conv.weights), conv.windows
    batch, _, height, width, channels = conv.x.type.shape
    require(conv.x.type.is_static and conv.type.dtype is FLOAT32 and channels == weights.type.shape[3])
    x = padded(_reshaped(conv.x, (batch, along.size, height * width, channels)), [(0, 0), along.pads, (0, 0), (0, 0)])
    whole = Selection(x, whole_spans(x), with_dim(x.type.shape, 1, along.output_size))
    firsts, reach = range(0, along.span, along.dilation), along.output_size * along.stride
    taps = [whole.with_span(1, range(first, first + reach, along.stride)).built() for first in firsts]
    frames = ops.Concatenation(tuple(taps), 3) if len(taps) > 1 else taps[0]
    image = _reshaped(frames, (batch * along.output_size, height, width, along.kernel * channels))
    filters = weights.rearranged(lambda array: np.concatenate(array, 2).transpose(3, 0, 1, 2))
    return ops.Conv2D(image, filters, conv.bias, conv.stride, conv.padding, conv.dilation, conv.activation)


def _gathered(op: ops.Gather) -> Value:
    require(not op.batch_dims)
    return _merged(replace(op, indices=_reshaped(op.indices, (product(op.indices.type.shape),))))[0]


def _gathered_by_tuples(op: ops.GatherNd) -> Value:
    with suppress(Decline):
        return _selected(selection(op))
    (*outer, depth), shape = op.indices.type.shape, op.x.type.shape
    if len(shape) > PORTABLE_RANK:
        require(0 < depth < PORTABLE_RANK)
        shape = (*shape[:depth], product(shape[depth:]))
    return ops.GatherNd(_reshaped(op.x, shape), _reshaped(op.indices, (product(outer), depth)))


def _selected(picked: Selection) -> Value:
    x, cuts = picked.x, picked.cut_axes
    move = _Merged.of([x.type.shape], [Use.INDEXED if axis in cuts else Use.KEPT for axis in range(x.type.rank)])
    if not move.fits:
        require(len(cuts) > 1)
        first = picked._replace(spans=whole_spans(x)).with_span(cuts[0], picked.spans[cuts[0]])
        x = _reshaped(_selected(first), first.lengths)
        return _selected(picked._replace(x=x).with_span(cuts[0], whole_spans(x)[cuts[0]]))
    x = move.convert(x)
    merged = Selection(x, move.placed({axis: picked.spans[axis] for axis in cuts}, whole_spans(x)), ())
    return merged._replace(shape=merged.lengths).built()
