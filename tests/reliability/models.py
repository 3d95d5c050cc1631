"""Small files that ask for a great deal."""

import numpy as np

from tests.formats import bindings as b

tfl, make = b.tfl, b.make


def graph(tensors, operators, inputs, outputs):
    return make(tfl.SubGraphT, tensors=tensors, operators=operators, inputs=inputs, outputs=outputs)


def with_shape(shape):
    model = b.small_model()
    for index in (0, 2, 3, 4):
        model.subgraphs[0].tensors[index].shape = list(shape)
    return model


def with_loop(body_shape=(2, 4)):
    """The small model, and then a WHILE whose condition is always true."""
    model = b.small_model()
    model.buffers.append(b.buffer(b"\1"))
    model.operatorCodes.append(b.code(b.Op.WHILE))
    main, options = model.subgraphs[0], make(tfl.WhileOptionsT, condSubgraphIndex=1, bodySubgraphIndex=2)
    main.tensors.append(b.tensor("looped"))
    main.operators.append(
        b.operator(3, [4], [5], builtinOptionsType=tfl.BuiltinOptions.WhileOptions, builtinOptions=options)
    )
    main.outputs = [5]
    model.subgraphs += [
        graph([b.tensor("x", body_shape), b.tensor("true", [1], type=b.Type.BOOL, buffer=2)], [], [0], [1]),
        graph([b.tensor("x", body_shape), b.tensor("y", body_shape)], [b.operator(2, [0], [1])], [0], [1]),
    ]
    return model


def nested_composites(depth, calls):
    """Each decomposition calls the next one `calls` times."""

    def call(callee, index):
        options = make(tfl.StableHLOCompositeOptionsT, name="nested", decompositionSubgraphIndex=callee)
        kind = tfl.BuiltinOptions2.StableHLOCompositeOptions
        return b.operator(0, [index], [index + 1], builtinOptions2Type=kind, builtinOptions2=options)

    graphs = [
        graph([b.tensor(f"t{i}") for i in range(calls + 1)], [call(level + 1, i) for i in range(calls)], [0], [calls])
        for level in range(depth)
    ]
    graphs.append(graph([b.tensor("x"), b.tensor("y")], [b.operator(1, [0], [1])], [0], [1]))
    codes = [b.code(b.Op.STABLEHLO_COMPOSITE), b.code(b.Op.TANH)]
    return make(tfl.ModelT, version=3, operatorCodes=codes, subgraphs=graphs, buffers=[tfl.BufferT()])


def with_huge_constant(code, size):
    """The small model, with another output: one number, broadcast to `size` × `size`."""
    model = b.small_model()
    model.buffers += [b.buffer(np.int32([size, size]).tobytes()), b.buffer(np.float32([1.5]).tobytes())]
    model.operatorCodes.append(b.code(code, version=2 if code == b.Op.BROADCAST_TO else 1))
    main = model.subgraphs[0]
    main.tensors += [
        b.tensor("shape", [2], type=b.Type.INT32, buffer=2),
        b.tensor("value", [1, 1] if code == b.Op.TILE else [], buffer=3),
        b.tensor("huge", [size, size]),
    ]
    main.operators.append(b.operator(3, [5, 6] if code == b.Op.FILL else [6, 5], [7]))
    main.outputs = [4, 7]
    return model
