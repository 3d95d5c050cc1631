import io
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tflite

import circlefuse
from circlefuse.ir import Opaque
from circlefuse.ops import Add, InstanceNorm, TransposeConv, vector
from circlefuse.testing import model_of, randn, tensor
from tests.formats import bindings as b
from tests.formats.bindings import Op, Type, make, tfl

TESTDATA = sorted((Path(__file__).parents[2] / "testdata").glob("*.tflite"))


def rewritten(data, format=None):
    return circlefuse.to_bytes(circlefuse.load(data)._copy(), format=format)


def optimized(data, **options):
    result = circlefuse.optimize(data, **options)
    assert result.journal.patches
    return circlefuse.to_bytes(result.model)


@pytest.mark.parametrize("path", TESTDATA, ids=lambda path: path.stem)
def test_a_converted_model_means_the_same_in_both_formats(path):
    data = path.read_bytes()
    assert b.meaning(rewritten(data)) == b.meaning(data)
    circle = rewritten(data, "circle")
    assert (circle[4:8], b.unpack(circle).version) == (b"CIR0", 0)
    assert b.meaning(rewritten(circle, "tflite")) == b.meaning(data)


def test_buffers_are_aligned_and_an_older_reader_agrees():
    data = rewritten(TESTDATA[0].read_bytes())
    model, start = tflite.Model.GetRootAs(data), np.frombuffer(data, np.uint8).ctypes.data
    filled = [model.Buffers(i).DataAsNumpy() for i in range(model.BuffersLength()) if model.Buffers(i).DataLength()]
    assert filled
    assert all((array.ctypes.data - start) % 16 == 0 for array in filled)


def test_rare_fields_survive():
    model = b.small_model()
    graph = model.subgraphs[0]
    dimension = make(
        tfl.DimensionMetadataT, format=1, arrayIndicesType=3, arrayIndices=make(tfl.Uint8VectorT, values=[1])
    )
    graph.tensors += [
        b.tensor("state", isVariable=True, shapeSignature=[-1, 4], hasRank=True),
        b.tensor(
            None, sparsity=make(tfl.SparsityParametersT, traversalOrder=[0, 1], dimMetadata=[dimension]), buffer=1
        ),
        b.tensor("external", externalBuffer=7),
        b.tensor("scratch", quantization=make(tfl.QuantizationParametersT, min=[-1.0], max=[1.0])),
        b.tensor("orphan", type=Type.FLOAT8_E5M2),
        b.tensor("out"),
    ]
    model.operatorCodes += [b.code(Op.CUSTOM, customCode="Mine", version=4), b.code(999)]
    extras = {"customOptions": [1, 2, 3], "intermediates": [8], "mutatingVariableInputs": [False, True]}
    graph.operators += [b.operator(3, [-1, 5, 6, 7], [10], debugMetadataIndex=3, **extras), b.operator(4, [10], [])]
    graph.debugMetadataIndex, model.description = 2, "by hand"
    model.externalBuffers = [make(tfl.ExternalBufferT, id=7, length=32)]
    data = b.pack(model)
    assert b.meaning(rewritten(data)) == b.meaning(data)
    after = b.unpack(optimized(data, verify=False)).subgraphs[0]
    assert after.tensors[after.operators[2].intermediates[0]].name == b"scratch"
    assert len(after.operators) == 4  # custom and unknown ops stay, though nothing reads them
    assert b"orphan" not in [tensor.name for tensor in after.tensors]


def test_signatures_and_blockwise_scales_follow_renumbered_tensors():
    model = b.small_model()
    graph = model.subgraphs[0]
    details = make(tfl.BlockwiseQuantizationT, scales=6, zeroPoints=-1, blockSize=4)
    blockwise = make(tfl.QuantizationParametersT, detailsType=2, details=details)
    graph.tensors += [
        b.tensor("w", type=Type.INT4, buffer=1, quantization=blockwise),
        b.tensor("scales", [4], buffer=1),
    ]
    graph.outputs.append(5)
    ports = [[make(tfl.TensorMapT, name=name, tensorIndex=index)] for name, index in (("in", 0), ("out", 4))]
    model.signatureDefs = [make(tfl.SignatureDefT, signatureKey="run", inputs=ports[0], outputs=ports[1])]
    after = b.unpack(optimized(b.pack(model), verify=False))
    tensors = after.subgraphs[0].tensors
    assert tensors[after.signatureDefs[0].outputs[0].tensorIndex].name == b"y"
    assert tensors[tensors[after.subgraphs[0].outputs[1]].quantization.details.scales].name == b"scales"


def test_an_opcode_in_the_old_field_alone_is_read():
    model = b.small_model()
    for code in model.operatorCodes:
        code.builtinCode = 0
    assert [op.kind for op in circlefuse.load(b.pack(model)).ops()] == ["ADD", "RELU", "TANH"]


def with_outside_buffer(model):
    weights = model.buffers[1].data.tobytes()
    model.buffers[1] = make(tfl.BufferT, offset=4096, size=len(weights))
    b.add_metadata(model, "buffer_location", b"outside flatbuffers")
    return b.pack(model).ljust(4096, b"\0") + weights


def test_buffers_outside_the_flatbuffer_stay_there_except_in_circle():
    data = with_outside_buffer(b.small_model())
    result = optimized(data)
    assert [entry.offset % 16 for entry in b.unpack(result).buffers if entry.offset] == [0]
    circle = rewritten(data, "circle")  # onert cannot read them
    assert not any(entry.offset for entry in b.unpack(circle).buffers)
    assert "buffer_location" not in b.metadata_of(circle)
    assert circlefuse.compare(data, circle).status == "passed"


@pytest.mark.parametrize("absolute", [True, False])
def test_the_appended_zip_keeps_its_members_and_its_kind_of_offsets(absolute):
    model = b.pack(b.small_model())
    file = io.BytesIO(model if absolute else b"")
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
        archive.writestr("vocab.txt", "a\n")
    result = optimized(file.getvalue() if absolute else model + file.getvalue())
    with zipfile.ZipFile(io.BytesIO(result)) as archive:
        assert [archive.read(name) for name in archive.namelist()] == [b"cat\ndog\n", b"a\n"]
    (directory,) = struct.unpack_from("<I", result, result.rindex(b"PK\5\6") + 16)
    assert result[directory:].startswith(b"PK\1\2") == absolute
    if absolute:
        (first,) = struct.unpack_from("<I", result, directory + 42)
        assert result[first:].startswith(b"PK\3\4")


def test_other_trailing_bytes_are_kept():
    assert optimized(b.pack(b.small_model()) + b"a vendor's stamp").endswith(b"a vendor's stamp")


def test_metadata_follows_a_rewrite():
    model = b.small_model()
    model.subgraphs[0].tensors.append(b.tensor("z"))
    model.subgraphs[0].operators.append(b.operator(2, [4], [5]))
    model.subgraphs[0].outputs = [5]
    b.add_metadata(model, "model_control_dependencies", bytes([1, 1, 1, 2 * 2, 2 * 3]))
    b.add_metadata(model, "OfflineMemoryAllocation", bytes(12))
    b.add_metadata(model, "TFLITE_METADATA", b"kept")
    b.add_metadata(model, "min_runtime_version", b"1.5.0".ljust(16, b"\0"))
    result = circlefuse.optimize(b.pack(model))
    assert b.metadata_of(circlefuse.to_bytes(result.model)) == {
        "model_control_dependencies": bytes([1, 1, 1, 2 * 1, 2 * 2]),
        "TFLITE_METADATA": b"kept",
        "min_runtime_version": b"1.5.0".ljust(16, b"\0"),
    }
    assert "OfflineMemoryAllocation" in result.notes[0]


def test_the_runtime_version_rises_with_an_op_version():
    y = Add(TransposeConv(vector((1, 4, 4, 2)), randn(2, 2, 2, 2), tensor(1, 2, 2, 2), stride=(2, 2)), randn(2))
    model = b.unpack(circlefuse.to_bytes(model_of(y)))
    model.metadata = []
    b.add_metadata(model, "min_runtime_version", b"1.9.0".ljust(16, b"\0"))
    result = optimized(b.pack(model))
    assert [code.version for code in b.unpack(result).operatorCodes] == [3]  # it has a bias now
    assert b.metadata_of(result)["min_runtime_version"] == b"2.3.0".ljust(16, b"\0")


@pytest.mark.parametrize("name", ["LiteRtStamp", "COMPRESSION_METADATA", "CIRCLE_TRAINING"])
def test_a_model_that_is_not_ours_to_rewrite_is_passed_through(name):
    model = b.small_model()
    b.add_metadata(model, name, b"x")
    result = circlefuse.optimize(b.pack(model))
    assert circlefuse.to_bytes(result.model) == b.pack(model)
    assert name in result.notes[0]


def with_new_field(table, slot, add):
    """Make a table's `Pack` write one more field, as a newer schema would."""
    pack = table.Pack

    def pack_more(builder):
        write_field = add(builder)

        class Newer:
            def __getattr__(self, name):
                return getattr(builder, name)

            def StartObject(self, _):  # noqa: N802
                builder.StartObject(slot + 1)
                write_field()

        return pack(Newer())

    table.Pack = pack_more


def test_a_newer_scalar_option_is_carried_and_its_op_left_alone():
    model = b.small_model()
    tanh = model.subgraphs[0].operators[2]
    tanh.builtinOptionsType, tanh.builtinOptions = tfl.BuiltinOptions.SoftmaxOptions, tfl.SoftmaxOptionsT()
    with_new_field(tanh.builtinOptions, 5, lambda builder: lambda: builder.PrependInt32Slot(5, 12345, 0))
    result = optimized(b.pack(model))
    options = tfl.Model.GetRootAs(result).Subgraphs(0).Operators(1).BuiltinOptions()
    assert struct.unpack_from("<i", result, options.Pos + options.Offset(4 + 2 * 5)) == (12345,)
    assert isinstance(list(circlefuse.load(result).ops())[1], Opaque)
    with pytest.raises(circlefuse.ConversionError, match="field 5 of SoftmaxOptions"):
        rewritten(result, "circle")


def test_a_newer_field_that_cannot_be_carried_leaves_the_model_as_it_is_and_is_named():
    def string(builder):
        offset = builder.CreateString("from the future")
        return lambda: builder.PrependUOffsetTRelativeSlot(14, offset, 0)

    model = b.small_model()
    with_new_field(model.subgraphs[0].tensors[0], 14, string)
    data = b.pack(model)
    result = circlefuse.optimize(data)
    assert circlefuse.to_bytes(result.model) == data
    assert "field 14 of Tensor" in result.notes[0]
    with pytest.raises(circlefuse.ConversionError, match="field 14 of Tensor"):
        circlefuse.to_bytes(data, format="circle")


def test_a_fused_tanh_makes_an_op_opaque():
    model = b.small_model()
    model.subgraphs[0].operators[0].builtinOptions.fusedActivationFunction = tfl.ActivationFunctionType.TANH
    assert not circlefuse.optimize(b.pack(model)).journal.patches


def test_what_the_other_format_cannot_hold_is_named():
    circle = circlefuse.to_bytes(model_of(InstanceNorm(tensor(1, 2, 2, 3), randn(3), randn(3), 1e-5)))
    (code,) = b.unpack(circle).operatorCodes
    assert (code.deprecatedBuiltinCode, code.builtinCode) == (-2, -2)
    with pytest.raises(circlefuse.ConversionError, match="INSTANCE_NORM"):
        rewritten(circle, "tflite")
    for fields, name in (({"type": Type.INT2}, "INT2"), ({"externalBuffer": 3}, "external_buffer")):
        model = b.small_model()
        model.subgraphs[0].tensors.append(b.tensor("odd", **fields))
        with pytest.raises(circlefuse.ConversionError, match=name):
            rewritten(b.pack(model), "circle")


def test_numbers_and_slots_are_translated_between_the_formats():
    model = b.small_model()
    model.subgraphs[0].tensors.append(b.tensor("nibbles", type=Type.UINT4))
    model.subgraphs[0].debugMetadataIndex = 5
    graph = b.unpack(rewritten(b.pack(model), "circle")).subgraphs[0]
    assert (graph.tensors[5].type, graph.debugMetadataIndex) == (-1, 5)


def test_stale_stored_shapes_are_not_believed():
    model = b.small_model()
    model.subgraphs[0].tensors[0].shapeSignature = [-1, 4]
    model.subgraphs[0].tensors[3].shape = []
    assert [op.type.shape for op in circlefuse.load(b.pack(model)).ops()] == [(-1, 4)] * 3


def test_a_model_out_of_execution_order_is_left_as_it_is():
    model = b.small_model()
    model.subgraphs[0].operators.reverse()
    assert "execution order" in circlefuse.optimize(b.pack(model)).notes[0]
    assert all(isinstance(op, Opaque) for op in circlefuse.load(b.pack(model)).compute_ops())
