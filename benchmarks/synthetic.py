"""Models of any size for scale.py: python benchmarks/synthetic.py KIND SIZE FILE"""

import sys

import numpy as np

import circlefuse
from circlefuse.formats.wire import Union
from circlefuse.ir import BOOL, Const, Graph, Model, Opaque, Tensor, TensorType
from circlefuse.ir.build import build_graph
from circlefuse.ir.sealed import assign
from circlefuse.ops import Add, Concatenation, Conv2D, FullyConnected, Mul, Relu, Split, Tanh, Transpose
from circlefuse.testing import positive, randn, tensor

CHANNELS = 4
DENSE_WIDTH = 4096
DENSE_BYTES = 4 * DENSE_WIDTH**2


def batch_normalized(x, kernel=3):
    y = Conv2D(x, randn(CHANNELS, kernel, kernel, CHANNELS), randn(CHANNELS))
    return _typed(Add(Mul(y, positive(CHANNELS)), randn(CHANNELS)))


def chain(ops, kernel=3):
    """3×3 conv → mul → add, over and over."""
    y = _image()
    for _ in range(ops // 3):
        y = batch_normalized(y, kernel)
    return Model([build_graph([y])])


def pointwise_chain(ops):
    """The same with 1×1 convs, which then merge with each other: twice the rewrites."""
    return chain(ops, kernel=1)


def fan_out(ops):
    """One tensor with a conv → mul → add for each of its many readers."""
    x = _typed(Tanh(_image()))
    return Model([build_graph([Concatenation(tuple(batch_normalized(x) for _ in range(ops // 3)), 3)])])


def wide_split(ops):
    """A split with a conv → mul → add for each of its many parts."""
    count = ops // 3
    split = Split(Const(3), Tanh(tensor(1, 8, 8, CHANNELS * count)), count)
    return Model([build_graph([Concatenation(tuple(batch_normalized(split.result(i)) for i in range(count)), 3)])])


def region(ops):
    """One long run of elementwise ops between two transposes that cancel."""
    y = _typed(Transpose(_image(), Const([0, 3, 1, 2])))
    for _ in range(ops // 2):
        y = _typed(Tanh(Add(y, randn(CHANNELS, 1, 1))))
    return Model([build_graph([Transpose(y, Const([0, 2, 3, 1]))])])


def subgraphs(count):
    """A row of IF ops, each branch a subgraph of ten conv → mul → add."""
    condition, x = tensor(1, dtype=BOOL), _image()
    ops, y = [], x
    for index in range(1, count, 2):
        op = Opaque((condition, y), "IF", has_effect=True)
        y = Tensor(x.type, f"if_{index}")
        assign(op, outputs=(y,))
        options = {"then_subgraph_index": index, "else_subgraph_index": index + 1}
        op._wire = {"inputs": (0, 0), "builtin_options": Union("IfOptions", options)}
        ops.append(op)
    return Model([Graph([condition, x], [y], ops), *(chain(30).graphs[0] for _ in range(2 * len(ops)))])


def weights(mebibytes):
    """Large dense layers of one size that no rule touches, and then one small fold."""
    rng = np.random.default_rng(0)
    y = tensor(1, DENSE_WIDTH)
    for _ in range((mebibytes << 20) // DENSE_BYTES):
        dense = (rng.random((DENSE_WIDTH, DENSE_WIDTH), np.float32) - 0.5) * np.float32(0.08)
        y = _typed(Tanh(FullyConnected(y, Const.from_raw(dense), randn(DENSE_WIDTH))))
    y = FullyConnected(y, randn(CHANNELS, DENSE_WIDTH), randn(CHANNELS))
    return Model([build_graph([Relu(Add(Mul(y, positive(CHANNELS)), randn(CHANNELS)))])])


def _image():
    return Tensor(TensorType((1, 8, 8, CHANNELS)), "image")


def _typed(op):
    """Infer the type now, since asking at the end of a long expression would recurse through all of it."""
    return op.typed(op.type)


KINDS = {kind.__name__: kind for kind in (chain, pointwise_chain, fan_out, wide_split, region, subgraphs, weights)}

if __name__ == "__main__":
    kind, size, path = sys.argv[1:]
    circlefuse.save(KINDS[kind](int(size)), path)
