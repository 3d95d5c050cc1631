"""The memory that a model's activations need, for runtimes that do not say."""

from circlefuse.ir import Const, Model, Tensor


def peak_activation_bytes(model: Model) -> int:
    """The most that is live at once in the main graph, in file order. No kernel's scratch space is counted."""
    graph = model.graphs[0]
    live = set(graph.outputs)
    size = peak = sum(map(_bytes, live))
    for op in reversed(graph.nodes()):
        born = {*op.input_tensors, *op.outputs} - live
        size += sum(map(_bytes, born))
        peak = max(peak, size)
        live |= born
        live.difference_update(op.outputs)
        size -= sum(map(_bytes, op.outputs))
    return peak


def _bytes(tensor: Tensor) -> int:
    dtype = tensor.type.dtype.numpy
    return 0 if isinstance(tensor, Const) or dtype is None else tensor.type.size * dtype.itemsize
