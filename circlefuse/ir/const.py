"""Constants. Rules see real numbers; each way of deriving a constant keeps its encoding."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt

from circlefuse.ir import encoding
from circlefuse.ir.blob import Blob
from circlefuse.ir.decline import Decline, require
from circlefuse.ir.sealed import assign
from circlefuse.ir.types import FLOAT16, FLOAT32, INT8, Array, DType, Quantization, Shape, TensorType, along
from circlefuse.ir.values import Tensor, Value, Wire

_LARGEST_BROADCAST = 1 << 24
_FLOAT64 = np.dtype(np.float64)


class Const(Tensor):
    """An immutable constant, read from the file only when asked for.

    `Const(numbers)` is a *literal*: the engine stores it as its reader needs, in float32 or
    with the right quantization parameters. Python integers become int32.
    """

    source: "Const | None" = None
    """The narrower constant that a DEQUANTIZE or DENSIFY turns into this one."""
    is_literal: bool = False
    is_packed: bool = False
    """Sparse or blockwise: the bytes are not one number per element."""
    _exact: "tuple[Array | Const, Array | None] | None" = None
    """The numbers before rounding, as a base and a factor, so that a chain of folds rounds once."""
    _unpack: "Callable[[Const], Const] | None" = None
    """Given by the reader, since how weights are packed is the file format's business."""

    def __init__(self, values: npt.ArrayLike) -> None:
        exact = _unless_inflated(np.asarray(values))
        if exact.dtype.kind == "f":
            stored = _as_float32(exact)
        else:
            stored = exact.astype(np.int32) if exact.dtype.kind == "i" and not hasattr(values, "dtype") else exact
        super().__init__(TensorType._plain(stored.shape, DType.of(stored.dtype)), blob=Blob(stored.tobytes()))
        assign(self, is_literal=True, _exact=(exact, None) if exact.dtype.char == "d" else None)

    @classmethod
    def in_blob(cls, type: TensorType, blob: Blob | None, name: str = "", wire: Wire | None = None) -> "Const":
        const = cls.__new__(cls)
        Tensor.__init__(const, type, name, wire, blob)
        return const

    @classmethod
    def from_raw(cls, raw: Array, quant: Quantization | None = None) -> "Const":
        """A constant that stores exactly these elements."""
        type = TensorType._plain(raw.shape, DType.of(raw.dtype)).with_quant(quant)
        return cls.in_blob(type, Blob(_unless_inflated(raw).tobytes()))

    @classmethod
    def quantized(cls, values: Array, quant: Quantization, dtype: DType) -> "Const":
        return cls.from_raw(encoding.quantize(values, quant, dtype), quant)._standing_for(values)

    @classmethod
    def float16(cls, values: Array) -> "Const":
        """Stored in float16, read as float32."""
        with np.errstate(over="ignore"):
            return cls.from_raw(values.astype(np.float16))._standing_for(values).decoded()

    def decoded(self) -> "Const":
        """The float32 constant that a DEQUANTIZE makes of this one."""
        const = Const.in_blob(TensorType(self.type.shape), None)
        assign(const, source=self)
        return const

    def unpacked(self) -> "Const":
        """The same numbers with one element for each, if they are stored sparse, in 4 bits or in blocks."""
        return self if self._unpack is None else self._unpack(self)

    @property
    def storage(self) -> "Const":
        """The constant that holds the bytes."""
        const = self
        while const.source is not None:
            const = const.source
        return const

    @property
    def is_sparse(self) -> bool:
        return "sparsity" in (self._wire or {})

    @property
    def raw(self) -> Array:
        """The elements as an op reads them."""
        dtype = self.type.dtype.numpy
        if self.source is not None:
            return self.values.astype(dtype)
        if dtype is None or self.is_packed:
            raise Decline(f"{self.name or 'a constant'} is sparse or packed")
        if self._blob is None:
            return np.empty(self.type.shape, dtype)  # it has no elements
        try:
            return np.ndarray(self.type.shape, dtype, self._blob.memory, self._blob.start)
        except (TypeError, ValueError):
            raise Decline(f"the data of {self.name} does not fit its shape") from None

    @property
    def values(self) -> Array:
        """The numbers meant: float64 if the constant is float or quantized, else as stored."""
        if self.source is not None:
            return self.storage.values
        if self._exact is None:
            return self._real(self.raw)
        base, factor = self._exact
        values = base.values if isinstance(base, Const) else base
        return _read_only(values) if factor is None else values * factor

    @property
    def rounded_values(self) -> Array:
        """The numbers that the file will hold."""
        return self.storage._real(self.storage.raw)

    @property
    def is_narrowed(self) -> bool:
        """Whether a rule's numbers were rounded to fewer bits than float32 has, to make this constant."""
        stored = self.storage
        if stored._exact is None or stored.type.dtype is FLOAT32:
            return False
        return not np.array_equal(stored.values, stored.rounded_values)

    def _real(self, raw: Array) -> Array:
        if self.type.quant is not None:
            return encoding.dequantize(raw, self._checked_quantization())
        return raw.astype(_FLOAT64) if raw.dtype.kind == "f" else raw

    def scaled(self, factors: Array, axis: int) -> "Const":
        """Multiply each slice along `axis` by its factor, or all of them by a single one."""
        if all(factor == 1 for factor in factors.flat):
            return self
        if self.source is not None:
            return self.storage.scaled(factors, axis).decoded()
        if self.type.quant is not None and (rescaled := self._rescaled(factors, axis)) is not None:
            return rescaled
        factor = along(factors, axis, self.type.rank)
        const = self.with_values(self.values * factor, axis)
        # Remember the recipe, not the product: float64 copies of every weight would be large.
        base, earlier = self._exact or (self, None)
        const._exact = base, factor if earlier is None else factor * earlier
        return const

    def with_values(self, values: Array, axis: int | None = None) -> "Const":
        """Other weights in this constant's encoding. `axis` is that of their output channels."""
        if self.source is not None:
            return self.storage.with_values(values, axis).decoded()
        dtype, quant = self.type.dtype, self.type.quant
        if dtype.numpy is None or self.is_packed:
            raise Decline(f"{self.name} is sparse or packed")
        if dtype is FLOAT32:
            const = Const.from_raw(_as_float32(values))._standing_for(values)
            assign(const, is_literal=self.is_literal)
            return const
        require(np.isfinite(values).all(), "the new weights are not finite")
        if dtype is FLOAT16:
            const = Const.float16(values).storage
        elif quant is not None:
            scale_axis = (quant.axis if axis is None else axis) if quant.per_channel else None
            const = Const.quantized(values, encoding.weight_quantization(values, dtype, scale_axis), dtype)
            const._checked_quantization()
        else:
            raise Decline(f"{self.name} does not hold real numbers")
        encoding.require_faithful(values, const.rounded_values, dtype, axis)
        return const

    def transposed(self, permutation: Sequence[int]) -> "Const":
        return self.rearranged(lambda array: array.transpose(permutation))

    def reshaped(self, shape: Shape) -> "Const":
        return self.rearranged(lambda array: array.reshape(shape))

    def rearranged(self, move: Callable[[Array], Array]) -> "Const":
        """Apply a function that only moves, repeats or drops elements. No number changes."""
        if self.source is not None:
            return self.storage.rearranged(move).decoded()
        quant = self.type.quant
        if quant is not None and quant.per_channel:
            quant = _moved_quantization(self._checked_quantization(), self.type.shape, move)
        const = Const.from_raw(np.asarray(move(self.raw)), quant)
        assign(const, is_literal=self.is_literal)
        return const if self._exact is None else const._standing_for(np.asarray(move(self.values)))

    def _standing_for(self, values: Array) -> "Const":
        self._exact = np.asarray(values, np.float64), None
        return self

    def _checked_quantization(self) -> Quantization:
        quant, shape = self.type.quant, self.type.shape
        assert quant is not None
        if quant.per_channel:
            if len(shape) == 1:  # old converters give a bias its filter's axis
                quant = quant._replace(axis=0)
            fits = 0 <= quant.axis < len(shape) and shape[quant.axis] == len(quant.scales)
            require(fits, f"the scales of {self.name} do not match its shape")
        require(all(0 < scale < math.inf for scale in quant.scales), "a scale is zero or out of range")
        return quant

    def _rescaled(self, factors: Array, axis: int) -> "Const | None":
        """Scale integers without rounding them again: size into the scales, sign into the data."""
        quant = self._checked_quantization()
        sizes = np.abs(factors)
        if (sizes == sizes[0]).all():
            sizes = sizes[:1]
        elif not (quant.per_channel and quant.axis == axis):
            return None
        scales = np.multiply(quant.scales, np.where(sizes > 0, sizes, 1))
        rescaled = Quantization.of(scales, quant.zero_points, quant.axis)
        if (factors > 0).all():
            const = Const.in_blob(self.type.with_quant(rescaled), self._blob)
            require(not self.is_packed, f"{self.name} is sparse or packed")
        elif self.type.dtype is INT8 and not any(quant.zero_points):
            raw = encoding.negated_where(self.raw, along(np.sign(factors), axis, self.type.rank))
            if raw is None:
                return None
            const = Const.from_raw(raw, rescaled)
        else:
            return None
        const._checked_quantization()
        return const


def constant(value: Value | None, reason: str = "") -> Const:
    """`value` if it is a constant; otherwise decline."""
    if not isinstance(value, Const):
        raise Decline(reason)
    return value


def integers(value: Value | None) -> Shape:
    """The elements of a constant such as a shape or a list of axes; otherwise decline."""
    raw = constant(value).raw
    require(raw.dtype.kind in "iu")
    return tuple(raw.ravel().tolist())


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _unless_inflated(array: Array) -> Array:
    """A broadcast view costs nothing until it is stored."""
    if array.size > _LARGEST_BROADCAST:
        is_broadcast = any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True))
        require(not is_broadcast, "the new constant would be too large")
    return array


@np.errstate(over="raise", under="raise")
def _as_float32(values: Array) -> Array:
    """Kernels flush subnormal numbers to zero. Some may be that small, as in a dead channel, but not all."""
    try:
        return values.astype(np.float32)
    except FloatingPointError:
        with np.errstate(all="ignore"):
            stored = values.astype(np.float32)
    require(np.array_equal(np.isinf(stored), np.isinf(values)), "a new constant overflows float32")
    require(not (np.abs(stored) < np.finfo(np.float32).tiny).all(), "a new constant underflows float32")
    return stored


def _moved_quantization(quant: Quantization, shape: Shape, move: Callable[[Array], Array]) -> Quantization:
    """Follow each element's channel through `move`, to find the axis that now carries the scales."""
    ids = np.arange(len(quant.scales), dtype=np.int32)
    moved = np.asarray(move(np.broadcast_to(along(ids, quant.axis, len(shape)), shape)))
    for axis in range(moved.ndim if moved.size else 0):
        channels = np.moveaxis(moved, axis, 0).reshape(moved.shape[axis], -1)
        if (channels == channels[:, :1]).all():
            kept = channels[:, 0]
            return Quantization.of(np.take(quant.scales, kept), np.take(quant.zero_points, kept), axis)
    raise Decline("the per-channel scales would no longer lie along one axis")
