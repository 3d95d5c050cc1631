"""What a model costs: its weights, its arithmetic and its memory, all from the declared shapes."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from circlefuse.analysis.buffers import peak_memory
from circlefuse.ir import Blob, Const, Graph, Model, Op
from circlefuse.ops import BatchMatMul, Composite, Linear

# Parts of the names of ops that may multiply matrices, but whose options or callees are not decoded.
_HIDES_ARITHMETIC = ("ATTENTION", "CALL", "CASE", "COMPOSITE", "CONV", "CUSTOM", "DOT_GENERAL", "FULLY_CONNECTED",
                     "GRU", "LSTM", "MATMUL", "RNN", "SVDF", "UNKNOWN", "WHILE")  # fmt: skip


def weights_by_encoding(model: Model) -> list[dict[str, Any]]:
    """Largest first. A buffer that several tensors share counts once."""
    stored: dict[Blob, Const] = {}
    for op in model.ops():
        stored.update((t._blob, t) for t in op.input_tensors if isinstance(t, Const) and t._blob is not None)
    totals: dict[str, Counter[str]] = {}
    for blob, const in stored.items():
        totals.setdefault(_encoding(const), Counter()).update(tensors=1, elements=const.type.size, bytes=blob.size)
    return [{"encoding": name, **total} for name, total in sorted(totals.items(), key=lambda item: -item[1]["bytes"])]


def cost_of(graph: Graph) -> dict[str, Any]:
    """Of one call. A dynamic dimension counts as 1."""
    ops = list(_unfolded(graph))
    counted = [op for op in ops if isinstance(op, Linear | BatchMatMul) and op.is_ranked]
    uncounted = {op.kind for op in set(ops).difference(counted) if _hides_arithmetic(op.kind)}
    peak, at = peak_memory(graph)
    tensors = [*graph.inputs, *(tensor for op in ops for tensor in op.outputs)]
    return {
        "multiply_accumulates": sum(op.multiply_accumulates for op in counted),
        "uncounted_ops": sorted(uncounted),
        "peak_activation_bytes": peak,
        "peak_at": at and at.name,
        "is_dynamic": not all(tensor.type.is_static for tensor in tensors if tensor.type.dtype.numpy is not None),
    }


def _encoding(const: Const) -> str:
    type = const.type
    form = "" if type.quant is None else " per channel" if type.quant.per_channel else " per tensor"
    return f"{type.dtype}{form}{', packed' if const.is_packed else ''}"


def _unfolded(graph: Graph) -> Iterator[Op]:
    for op in graph.nodes():
        yield from _unfolded(op.body) if isinstance(op, Composite) else [op]


def _hides_arithmetic(kind: str) -> bool:
    return kind == "IF" or (kind != "CALL_ONCE" and any(part in kind for part in _HIDES_ARITHMETIC))
