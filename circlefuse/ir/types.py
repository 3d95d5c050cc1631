"""Element types, quantization and shapes."""

import math
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from circlefuse.ir.sealed import assign

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

DYNAMIC: Final = -1
"""A dimension that is known only at run time. Two of them need not be equal."""

_NUMPY_TYPES = frozenset(
    ["BOOL", "COMPLEX64", "COMPLEX128", "FLOAT16", "FLOAT32", "FLOAT64"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
)


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type, by its name in the formats. There is one object per name."""

    name: str
    numpy: np.dtype[Any] | None
    """None for strings, resources and packed types."""

    @staticmethod
    @cache
    def named(name: str) -> "DType":
        return DType(name, np.dtype(name.lower()) if name in _NUMPY_TYPES else None)

    @staticmethod
    @cache
    def of(dtype: np.dtype[Any]) -> "DType":
        return DType.named(dtype.name.upper())

    @cached_property
    def itemsize(self) -> int:
        return 1 if self.numpy is None else self.numpy.itemsize

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        info = np.iinfo(self.name.lower())
        return int(info.min), int(info.max)

    def __repr__(self) -> str:
        return self.name.lower()

    def __reduce__(self) -> tuple[object, ...]:
        return DType.named, (self.name,)  # in another process too, there is one object per name


BOOL: Final = DType.named("BOOL")
FLOAT16: Final = DType.named("FLOAT16")
FLOAT32: Final = DType.named("FLOAT32")
INT8: Final = DType.named("INT8")
INT16: Final = DType.named("INT16")
INT32: Final = DType.named("INT32")
INT64: Final = DType.named("INT64")
UINT8: Final = DType.named("UINT8")
STRING: Final = DType.named("STRING")
QUANTIZED_TYPES: Final = (INT8, UINT8, INT16)


class Quantization(NamedTuple):
    """real = scale · (stored − zero point), for the whole tensor or per slice along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0

    @classmethod
    def of(cls, scales: npt.ArrayLike, zero_points: npt.ArrayLike = 0, axis: int = 0) -> "Quantization":
        """Round the scales to float32, as a file holds them."""
        with np.errstate(over="ignore"):
            rounded = np.asarray(scales, np.float32).ravel()
        zeros = np.broadcast_to(np.ravel(zero_points), rounded.shape).astype(np.int64)
        return cls(tuple(rounded.tolist()), tuple(zeros.tolist()), axis if rounded.size > 1 else 0)

    @classmethod
    def covering(cls, low: float, high: float, dtype: DType) -> "Quantization":
        """The parameters with the smallest scale that cover zero and [low, high]. Kernels want int16 symmetric."""
        least, greatest = dtype.limits
        low, high = min(low, 0.0), max(high, 0.0)
        if dtype is INT16:
            return cls.of(max(-low, high) / greatest or 1.0)
        scale = (high - low) / (greatest - least) or 1.0
        return cls.of(scale, round(least - low / scale))

    @classmethod
    def fixed(cls, low: float, high: float, dtype: DType) -> "Quantization":
        """What kernels demand of a result that has a fixed range within [−1, 1]. It stops one step short of `high`."""
        if dtype is INT16:
            return cls.of(2.0**-15)
        scale = (high - low) / 256
        return cls.of(scale, round(dtype.limits[0] - low / scale))

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1

    @property
    def scale(self) -> float:
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        return self.zero_points[0]

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        """Scales and zero points, shaped to multiply with a tensor of this rank."""
        axis = self.axis if self.per_channel else 0
        return along(self.scales, axis, rank), along(self.zero_points, axis, rank)


@dataclass(frozen=True)
class TensorType:
    """What is known of a tensor for every run of the model."""

    shape: Shape
    dtype: DType = FLOAT32
    quant: Quantization | None = None
    ranked: bool = True
    """False if not even the rank is known. No rule is shown such a tensor."""
    rank: int = field(init=False, repr=False, compare=False)
    size: int = field(init=False, repr=False, compare=False)
    """The number of elements, counting a dynamic dimension as 1."""
    longest_axis: int = field(init=False, repr=False, compare=False)
    is_static: bool = field(init=False, repr=False, compare=False)
    is_real: bool = field(init=False, repr=False, compare=False)
    """Whether the algebra of real numbers applies: float32, or quantized."""

    def __post_init__(self) -> None:
        assign(
            self,
            rank=len(self.shape),
            size=abs(math.prod(self.shape)),
            longest_axis=max(self.shape, default=0),
            is_static=self.ranked and DYNAMIC not in self.shape,
            is_real=self.dtype is FLOAT32 or (self.quant is not None and self.dtype in QUANTIZED_TYPES),
        )

    @staticmethod
    @lru_cache(maxsize=4096)
    def _plain(shape: Shape, dtype: DType) -> "TensorType":
        """Unquantized. A model has many tensors and few types, so they are shared."""
        return TensorType(tuple(map(int, shape)), dtype)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def real_range(self) -> tuple[float, float]:
        """The values at which a tensor of this type saturates."""
        if self.quant is None or self.dtype.numpy is None:
            return -math.inf, math.inf
        least, greatest = self.dtype.limits
        scale, zero = self.quant.scale, self.quant.zero_point
        return scale * (least - zero), scale * (greatest - zero)

    def with_shape(self, shape: Shape) -> "TensorType":
        return self if shape == self.shape and self.ranked else TensorType(shape, self.dtype, self.quant)

    def with_quant(self, quant: Quantization | None) -> "TensorType":
        return self if quant is self.quant else TensorType(self.shape, self.dtype, quant, self.ranked)

    def _unranked(self) -> "TensorType":
        return TensorType((), self.dtype, self.quant, ranked=False)

    def __str__(self) -> str:
        dims = ",".join("?" if d == DYNAMIC else str(d) for d in self.shape)
        return f"{self.dtype}[{dims if self.ranked else '*'}]"


def along(vector: npt.ArrayLike, axis: int, rank: int) -> Array:
    """Shape a vector so that it broadcasts along `axis` of a tensor of this rank."""
    shape = [1] * rank
    if 0 <= axis < rank:
        shape[axis] = -1
    return np.asarray(vector).reshape(shape)


def may_be_equal(a: Shape, b: Shape) -> bool:
    """Whether two shapes agree wherever both are known."""
    return a == b or (len(a) == len(b) and all(x == y or DYNAMIC in (x, y) for x, y in zip(a, b, strict=True)))


@lru_cache(maxsize=1024)
def broadcast_shapes(a: Shape, b: Shape) -> Shape:
    if a == b:
        return a
    if len(a) < len(b):
        a, b = b, a
    dims = list(a)
    for i, y in enumerate(b, len(a) - len(b)):
        x = dims[i]
        if x == 1 or (x == DYNAMIC and y != 1):
            dims[i] = y
        elif y not in (1, x, DYNAMIC):
            raise ValueError(f"shapes {list(a)} and {list(b)} do not broadcast")
    return tuple(dims)
