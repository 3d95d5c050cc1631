"""Random graphs of the ops that rules touch, biased toward the shapes that they look for."""

import contextlib

import numpy as np

from circlefuse import ops, to_bytes
from circlefuse.ir import Const, Decline
from circlefuse.ops import Activation, Padding, reshape, vector
from circlefuse.testing import ENCODINGS, model_of, tensor
from tests.formats import bindings as b

STEPS = []


def step(weight=1, quantizes=True, among=STEPS):
    return lambda function: among.extend([(function, quantizes)] * weight) or function


class Builder:
    steps = STEPS
    encodings = ("float32",) * 4 + ENCODINGS
    most_steps, most_elements = 15, 3000

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.encoding = self.pick(self.encodings)
        self.is_quantized = "int" in self.encoding
        self.constants = []
        shape = self.input_shape()
        self.values = [tensor(*shape) for _ in range(self.pick([1, 1, 2]))]

    def input_shape(self):
        return self.pick([-1, 1, 1, 2]), self.pick([1, 4, 5, 6]), self.pick([4, 6, 7]), self.pick([1, 2, 4, 6])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def constant(self, *shape, size=1.0):
        known = [c for c in self.constants if c.type.shape == shape]
        if known and not self.is_quantized and self.chance(0.3):
            return self.pick(known)
        signs = self.rng.choice([-1, 1], shape) if self.chance(0.6) else 1
        self.constants.append(Const(np.asarray(self.rng.uniform(0.4, 1.6, shape) * signs * size, np.float32)))
        return self.constants[-1]

    def weights(self, *shape):
        return Const((self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32))

    def activation(self):
        return self.pick([Activation.NONE] * 7 + list(Activation))

    def like(self, x):
        return self.pick([v for v in self.values if v.type.shape == x.type.shape] or [x])

    def either_order(self, *operands):
        return operands[:: self.pick([1, -1])]

    def axis(self, x):
        return int(self.rng.integers(1, x.type.rank))

    def outputs(self):
        steps = [function for function, quantizes in self.steps if quantizes or not self.is_quantized]
        inputs, wanted = len(self.values), self.rng.integers(3, self.most_steps + 1)
        while len(self.values) < inputs + wanted:
            x = self.values[-1] if self.chance(0.8) else self.pick(self.values)
            with contextlib.suppress(Decline, ValueError, IndexError):  # the step does not fit this operand
                y = self.pick(steps)(self, x)
                if y.type.rank >= 2 and 0 < y.type.size < self.most_elements and -1 not in y.type.shape[1:]:
                    self.values.append(y)
        made = self.values[inputs:]
        return list(dict.fromkeys([made[-1], *(value for value in made if self.chance(0.12))]))


@step(5)
def conv(g, x):
    _, _, _, channels = x.type.shape
    kernel, stride = g.pick([(1, 1), (1, 1), (3, 3), (2, 3)]), g.pick([1, 1, 1, 2])
    dilation = g.pick([1, 1, 2]) if stride == 1 else 1
    options = (stride, stride), g.pick(list(Padding)), (dilation, dilation), g.activation()
    if g.chance(0.3):
        out = channels * g.pick([1, 1, 2])
        return ops.DepthwiseConv2D(x, g.weights(1, *kernel, out), g.constant(out), *options)
    groups = g.pick([1, 1, 1, channels, 2 - channels % 2]) if g.encoding in ("float32", "float16", "int8") else 1
    out = g.pick([channels, channels, 2 * channels])
    return ops.Conv2D(x, g.weights(out, *kernel, channels // groups), g.constant(out), *options)


@step()
def transpose_conv(g, x):
    batch, height, width, channels = x.type.shape
    if batch < 0:
        raise Decline
    shape = vector((batch, 2 * height, 2 * width, 4))
    return ops.TransposeConv(shape, g.weights(4, 3, 3, channels), x, g.pick([None, g.constant(4)]), (2, 2))


@step(2)
def dense(g, x):
    units = g.pick([4, x.type.shape[-1]])
    bias = g.pick([None, g.constant(units)])
    return ops.FullyConnected(x, g.weights(units, x.type.shape[-1]), bias, g.activation(), keep_num_dims=True)


@step(quantizes=False)
def matmul(g, x):
    if g.chance(0.5):
        return ops.BatchMatMul(x, g.weights(x.type.shape[-1], 4))
    if x.type.rank < 3:
        raise Decline
    rank = x.type.rank
    return ops.Mul(
        ops.BatchMatMul(x, ops.Transpose(g.like(x), vector((*range(rank - 2), rank - 1, rank - 2)))), Const(0.2)
    )


@step(7)
def with_constant(g, x):
    *_, before, last = x.type.shape
    shape = g.pick([(), (last,), (last,), (*[1] * (x.type.rank - 1), last), (max(before, 1), 1)])
    c = Const(np.full(shape, g.pick([0.0, 1.0]))) if g.chance(0.1) else g.constant(*shape)
    if not g.is_quantized and c.values.all() and g.chance(0.15):
        return ops.Div(x, c, g.activation())
    return g.pick([ops.Add, ops.Mul, ops.Mul, ops.Sub])(*g.either_order(x, c), g.activation())


@step(3)
def batch_norm(g, x):
    channels = x.type.shape[-1]
    return ops.Add(ops.Mul(x, g.constant(channels)), g.constant(channels), g.activation())


@step(3)
def combine(g, x):
    return g.pick([ops.Add, ops.Add, ops.Sub, ops.Mul])(*g.either_order(x, g.like(x)), g.activation())


@step(2)
def branches(g, x):
    layer = g.pick([conv, conv, dense])
    a, b = layer(g, x), g.pick([x, layer(g, x), layer(g, g.like(x))])
    if a.type.shape != b.type.shape:
        raise Decline
    return ops.Add(*g.either_order(a, b), g.activation())


@step(3)
def activation(g, x):
    return g.pick([ops.Relu, ops.Relu, ops.Relu6, ops.Tanh, ops.Logistic, lambda x: ops.LeakyRelu(x, 0.2)])(x)


@step(2, quantizes=False)
def spelled_out(g, x):
    c, last = Const, vector((x.type.rank - 1,))
    slope, centred = g.constant(x.type.shape[-1]), ops.Sub(x, ops.Mean(x, last, True))
    exponential = ops.Exp(ops.Sub(x, ops.ReduceMax(x, last, True)))
    return g.pick(
        [
            ops.Minimum(ops.Maximum(x, c(g.pick([0.0, -1.0]))), c(g.pick([6.0, 1.0, 5.0]))),
            ops.Maximum(x, ops.Mul(x, c(g.pick([0.1, 1.5, -0.5])))),
            ops.Sub(ops.Relu(x), ops.Mul(ops.Relu(ops.Neg(x)), slope)),
            ops.Mul(ops.Mul(x, ops.Relu6(ops.Add(x, c(3.0)))), c(g.pick([1 / 6, 0.2]))),
            ops.Div(exponential, ops.Sum(exponential, last, True)),
            ops.Div(centred, ops.Sqrt(ops.Add(ops.Mean(ops.Mul(centred, centred), last, True), c(0.1)))),
            ops.Mul(ops.Sum(x, last, True), c(1 / x.type.shape[-1])),
            ops.Neg(ops.Abs(x)),
        ]
    )


@step(2)
def pool(g, x):
    size, stride = g.pick([1, 2, 3]), g.pick([1, 2])
    kind = g.pick([ops.MaxPool2D, ops.AveragePool2D])
    return kind(x, (size, size), (stride, stride), g.pick(list(Padding)), g.activation())


@step()
def mean(g, x):
    return ops.Mean(x, vector(tuple({g.axis(x), g.axis(x)})), g.chance(0.6))


@step(4)
def transpose(g, x):
    earlier = [v.permutation for v in g.values if isinstance(v, ops.Transpose) and v.type.rank == x.type.rank]
    order = np.argsort(earlier[-1]) if earlier and g.chance(0.6) else [0, *(1 + g.rng.permutation(x.type.rank - 1))]
    return ops.Transpose(x, vector(tuple(map(int, order))))


@step(3)
def reshaping(g, x):
    batch, *rest = x.type.shape
    size = int(np.prod(rest))
    earlier = [v.type.shape[1:] for v in g.values if np.prod(v.type.shape[1:]) == size]
    if g.chance(0.2) and x.type.rank < 4:
        return ops.ExpandDims(x, Const(g.axis(x)))
    if g.chance(0.3) and 1 in rest:
        return ops.Squeeze(x, (1 + rest.index(1),))
    return reshape(
        x, (batch, *g.pick([*earlier, (size,), (size // rest[-1], rest[-1]), (1, rest[0], size // rest[0])]))
    )


@step(2)
def pad(g, x):
    amounts = np.zeros((x.type.rank, 2), np.int32)
    amounts[1:-1] = g.pick([(1, 1), (0, 1), (0, 0), (2, 1)])
    amounts[-1, 1] = g.pick([0, 0, 0, 2])
    padded = ops.Pad(x, Const(amounts))
    return g.pick([conv, pool])(g, padded) if g.chance(0.7) else padded


@step(2)
def slicing(g, x):
    axis, rank = g.axis(x), x.type.rank
    begin, size = [0] * rank, [-1] * rank
    begin[axis] = g.pick([0, 0, 1])
    size[axis] = int(g.rng.integers(1, x.type.shape[axis] - begin[axis] + 1))
    if g.chance(0.5):
        return ops.Slice(x, vector(tuple(begin)), vector(tuple(size)))
    strides = [g.pick([1, 1, 2, -1]) if i == axis else 1 for i in range(rank)]
    every = 2**rank - 1
    return ops.StridedSlice(x, *map(vector, (tuple(begin), (0,) * rank, tuple(strides))), every & ~(1 << axis), every)


@step(2)
def concatenate(g, x):
    parts = [x, *(g.like(x) for _ in range(g.pick([0, 1, 1, 2])))]
    return ops.Concatenation(tuple(parts), g.pick([g.axis(x), -1]))


@step()
def split(g, x):
    axis = g.axis(x)
    if x.type.shape[axis] % 2:
        raise Decline
    halves = ops.Split(Const(axis), x, 2)
    parts = g.either_order(halves.result(0), halves.result(1))
    return g.pick([ops.Concatenation(parts, axis), ops.Add(*parts), ops.Tanh(parts[0])])


@step()
def resize(g, x):
    _, height, width, _ = x.type.shape
    factor = g.pick([1, 2])
    return g.pick([ops.ResizeBilinear, ops.ResizeNearestNeighbor])(x, vector((height * factor, width * factor)))


def with_variable(model, g):
    """Pass one result through a resource variable."""
    graph, codes = model.subgraphs[0], len(model.operatorCodes)

    at = g.pick(range(len(graph.operators)))
    written, handle = graph.operators[at].outputs[0], len(graph.tensors)
    read = b.make(b.tfl.TensorT, **{**vars(graph.tensors[written]), "name": "read"})
    graph.tensors += [b.tensor("handle", [], type=b.Type.RESOURCE), read]
    for op in graph.operators[at + 1 :]:
        op.inputs = [handle + 1 if i == written and g.chance(0.7) else i for i in op.inputs]
    model.operatorCodes += map(b.code, (b.Op.VAR_HANDLE, b.Op.ASSIGN_VARIABLE, b.Op.READ_VARIABLE))
    options = {
        "builtinOptionsType": b.tfl.BuiltinOptions.VarHandleOptions,
        "builtinOptions": b.make(b.tfl.VarHandleOptionsT, sharedName="state"),
    }
    graph.operators[at + 1 : at + 1] = [
        b.operator(codes, [], [handle], **options),
        b.operator(codes + 1, [handle, written], []),
        b.operator(codes + 2, [handle], [handle + 1]),
    ]


def with_branch(model):
    """Move the graph into both branches of an IF."""
    body = model.subgraphs[0]
    ports = [body.tensors[i] for i in (*body.inputs, *body.outputs)]
    inputs, outputs = list(range(1, 1 + len(body.inputs))), list(range(1 + len(body.inputs), 1 + len(ports)))
    model.operatorCodes.append(b.code(b.Op.IF))
    branches = b.make(b.tfl.IfOptionsT, thenSubgraphIndex=1, elseSubgraphIndex=1)
    options = {"builtinOptionsType": b.tfl.BuiltinOptions.IfOptions, "builtinOptions": branches}
    call = b.operator(len(model.operatorCodes) - 1, [0, *inputs], outputs, **options)
    tensors = [b.tensor("condition", [1], type=b.Type.BOOL), *ports]
    model.subgraphs.insert(
        0, b.make(b.tfl.SubGraphT, tensors=tensors, operators=[call], inputs=[0, *inputs], outputs=outputs)
    )


def random_model(seed, builder=Builder):
    g = builder(seed)
    model = b.unpack(to_bytes(model_of(g.outputs(), g.encoding)))
    # LiteRT itself corrupts its heap when a variable is resized.
    if g.encoding == "float32" and g.values[0].type.is_static and g.chance(0.25):
        with_variable(model, g)
    if g.chance(0.1):
        with_branch(model)
    return b.pack(model)
