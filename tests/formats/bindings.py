"""Files made and read with the makers' own bindings, so that circlefuse does not check itself."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tfl
from ai_edge_litert.interpreter import Interpreter

Op, Type = tfl.BuiltinOperator, tfl.TensorType


def make(cls, **fields):
    table = cls()
    for name, value in fields.items():
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


def buffer(data):
    return make(tfl.BufferT, data=np.frombuffer(bytes(data), np.uint8))


def code(number, **fields):
    return make(tfl.OperatorCodeT, builtinCode=number, deprecatedBuiltinCode=min(number, 127), **fields)


def tensor(name, shape=(2, 4), **fields):
    return make(tfl.TensorT, name=name, shape=list(shape), **fields)


def operator(index, inputs, outputs, **fields):
    return make(tfl.OperatorT, opcodeIndex=index, inputs=inputs, outputs=outputs, **fields)


def small_model():
    """y = tanh(relu(x + c)). Fusing the RELU removes tensor 2 and op 1, so later indices move."""
    graph = make(
        tfl.SubGraphT,
        name="main",
        tensors=[tensor("x"), tensor("c", [4], buffer=1), tensor("sum"), tensor("relu"), tensor("y")],
        operators=[
            operator(
                0, [0, 1], [2], builtinOptionsType=tfl.BuiltinOptions.AddOptions, builtinOptions=tfl.AddOptionsT()
            ),
            operator(1, [2], [3]),
            operator(2, [3], [4]),
        ],
        inputs=[0],
        outputs=[4],
    )
    buffers = [tfl.BufferT(), buffer(np.array([1, -1, 0.5, 2], np.float32).tobytes())]
    codes = [code(Op.ADD), code(Op.RELU), code(Op.TANH)]
    return make(tfl.ModelT, version=3, operatorCodes=codes, subgraphs=[graph], buffers=buffers, metadata=[])


def add_metadata(model, name, data):
    model.buffers.append(buffer(data))
    model.metadata.append(make(tfl.MetadataT, name=name, buffer=len(model.buffers) - 1))


def pack(model, identifier=b"TFL3"):
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), identifier)
    return bytes(builder.Output())


def unpack(data):
    if data[4:8] == b"CIR0":
        from circle_schema.v0_10.circle.Model import ModelT

        return ModelT.InitFromPackedBuf(data, 0)
    return tfl.ModelT.InitFromPackedBuf(data, 0)


def run(data, *inputs):
    interpreter = Interpreter(model_content=data)
    interpreter.allocate_tensors()
    for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def contents(data, entry):
    if entry.offset > 1:
        return data[entry.offset : entry.offset + entry.size]
    return b"" if entry.data is None else entry.data.tobytes()


def metadata_of(data):
    model = unpack(data)
    return {entry.name.decode(): contents(data, model.buffers[entry.buffer]) for entry in model.metadata or ()}


def meaning(data):
    """A file as nested plain data, with buffer and operator-code indices replaced by what they point to."""
    model = unpack(data)

    def plain(value, field=None):
        if field == "buffer":
            return contents(data, model.buffers[value]) if value else b""
        if field == "metadataBuffer" and value is not None:
            return [plain(index, "buffer") for index in value]
        if field == "opcodeIndex":
            entry = model.operatorCodes[value]
            old = entry.deprecatedBuiltinCode
            return old if old < 0 else max(old, entry.builtinCode), entry.customCode or b"", entry.version
        if isinstance(value, np.ndarray | list):
            return [plain(item) for item in value] or None
        if hasattr(value, "__dict__"):
            return {k: plain(v, k) for k, v in vars(value).items() if k not in ("buffers", "operatorCodes")}
        return None if value == b"" else "nan" if value != value else value

    return plain(model)
