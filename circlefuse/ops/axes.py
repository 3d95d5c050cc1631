"""Small arithmetic on axes and on dimensions that may be dynamic."""

from circlefuse.ir import DYNAMIC, Shape


def normalized(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is outside rank {rank}")
    return axis % rank


def with_dim(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def total(sizes: Shape) -> int:
    return DYNAMIC if DYNAMIC in sizes else sum(sizes)


def at_rank(shape: Shape, rank: int) -> Shape:
    """With the leading axes that broadcasting adds."""
    return (1,) * (rank - len(shape)) + shape
