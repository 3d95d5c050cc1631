"""MediaPipe's and LiteRT-LM's bundles."""

import io
import json
import struct
import subprocess
import sys
import zipfile

import pytest

import circlefuse
from tests.edit.support import validate

NOTES = b"not a model"
# MediaPipe reads a bundle only for a task, and lists what it found when that task's models are missing.
OPEN_AS_HANDS = """
from mediapipe.tasks.python import BaseOptions, vision
vision.HandLandmarker.create_from_options(vision.HandLandmarkerOptions(BaseOptions(model_asset_path="out.task")))
"""


def zipped(members, prefix=b"\0\0", compressed=()):
    file = io.BytesIO()
    file.write(prefix)
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = b"made by a test"
        for name, data in members.items():
            method = zipfile.ZIP_DEFLATED if name in compressed else zipfile.ZIP_STORED
            archive.writestr(zipfile.ZipInfo(name, (2020, 2, 2, 0, 0, 0)), data, method)
    return file.getvalue()


def in_place(data):
    """The stored members as MediaPipe takes them: from where they lie, by absolute offsets."""
    found = {}
    for entry in zipfile.ZipFile(io.BytesIO(data)).infolist():
        start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", data, entry.header_offset + 26))
        if entry.compress_type == zipfile.ZIP_STORED:
            assert start % 16 == 0
            found[entry.filename] = data[start : start + entry.file_size]
    return found


@pytest.fixture
def model(testdata):
    return (testdata / "convnet.tflite").read_bytes()


@pytest.fixture
def fused(model):
    return circlefuse.to_bytes(circlefuse.optimize(model, verify=False).model)


def test_each_model_of_nested_bundles_is_optimized_and_the_rest_kept(cli, tmp_path, model, fused):
    inner = zipped({"../../escape.tflite": model, "labels.txt": NOTES})
    members = {"détecteur": model, "/notes": NOTES, "hands.task": inner, "packed.txt": NOTES * 9}
    (tmp_path / "in.task").write_bytes(zipped(members, compressed=["packed.txt"]))
    shown = cli("optimize", "in.task", "-o", "out.task", "--report", "r.json").stdout
    assert "hands.task/../../escape.tflite" in shown
    data = (tmp_path / "out.task").read_bytes()
    outer, archive = in_place(data), zipfile.ZipFile(io.BytesIO(data))
    assert (outer["détecteur"], outer["/notes"]) == (fused, NOTES)
    assert in_place(outer["hands.task"]) == {"../../escape.tflite": fused, "labels.txt": NOTES}
    assert (archive.namelist(), archive.comment, archive.read("packed.txt")) == (
        list(members),
        b"made by a test",
        NOTES * 9,
    )
    assert archive.getinfo("packed.txt").compress_type == zipfile.ZIP_DEFLATED
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.task", "out.task", "r.json"]
    listing = json.loads((tmp_path / "r.json").read_text())
    validate(listing, "bundle")
    assert [m["report"]["verification"]["status"] for m in listing["members"] if "report" in m] == ["passed"] * 2


@pytest.mark.filterwarnings("error")
def test_odd_names_keep_their_bytes(tmp_path, model, fused):
    """Info-ZIP and macOS write UTF-8 without saying so, and nothing forbids two members of one name."""
    data = zipped({"folder/": b"", "folder/XX.tflite": model, "same-1": model, "same-2": NOTES, "C:\\\x1b[2J": NOTES})
    data = data.replace(b"XX.tflite", "é.tflite".encode()).replace(b"same-2", b"same-1")
    (tmp_path / "in.task").write_bytes(data)
    circlefuse.optimize_bundle(tmp_path / "in.task", tmp_path / "out.task", verify=False)
    before, after = (zipfile.ZipFile(io.BytesIO((tmp_path / f"{side}.task").read_bytes())) for side in ("in", "out"))
    assert after.namelist() == before.namelist()
    assert [after.read(entry) for entry in after.infolist()] == [b"", fused, fused, NOTES, NOTES]
    assert (tmp_path / "out.task").read_bytes().count("folder/é.tflite".encode()) == 2
    assert len(in_place((tmp_path / "out.task").read_bytes())) == 4


def test_inspect_shows_each_model(cli, tmp_path, model):
    (tmp_path / "in.task").write_bytes(zipped({"a.tflite": model, "notes": NOTES}))
    listing = circlefuse.inspect(tmp_path / "in.task", target="tflm")
    validate(listing, "bundle")
    assert listing["members"][0]["inspection"] == circlefuse.inspect(model, target="tflm")
    assert "CONV_2D" in cli("inspect", "in.task").stdout


def test_a_bundle_with_nothing_to_gain_is_copied_and_one_in_a_batch_is_optimized(cli, tmp_path, model, fused):
    (tmp_path / "done.task").write_bytes(zipped({"a.tflite": fused}))
    (tmp_path / "new.task").write_bytes(zipped({"a.tflite": model}))
    assert "new.task/a.tflite" in cli("optimize", "done.task", "new.task", "-o", "out/", "--report", "r.json").stdout
    validate(json.loads((tmp_path / "r.json").read_text()), "batch")
    assert (tmp_path / "out" / "done.task").read_bytes() == (tmp_path / "done.task").read_bytes()
    assert in_place((tmp_path / "out" / "new.task").read_bytes()) == {"a.tflite": fused}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda model: zipped({"a.tflite": model, "b.tflite": model[:900]}), r"in.task: b.tflite: the file is"),
        (lambda model: zipped({"a.tflite": model})[:-30], "the bundle cannot be read"),
        (lambda model: zipped({"notes": NOTES}), "holds none"),
    ],
)
def test_a_damaged_bundle_is_named_and_nothing_is_written(tmp_path, model, make, words):
    (tmp_path / "in.task").write_bytes(make(model))
    with pytest.raises(circlefuse.ModelError, match=words):
        circlefuse.optimize_bundle(tmp_path / "in.task", tmp_path / "out.task", verify=False)
    assert not (tmp_path / "out.task").exists()


WRONG_RULE = """
from circlefuse import ops
from circlefuse.authoring import Match, rule

@rule
def drop_factor(op: ops.Mul, m: Match):
    return op.a
"""


@pytest.mark.parametrize(("source", "output"), [("in.task", "out.task"), ("in.task", "out/"), ("a.tflite", "out/")])
def test_a_mismatch_in_a_bundle_or_a_batch_names_the_model(cli, tmp_path, model, source, output):
    (tmp_path / "a.tflite").write_bytes(model)
    (tmp_path / "in.task").write_bytes(zipped({"a.tflite": model}))
    (tmp_path / "wrong.py").write_text(WRONG_RULE)
    error = cli("optimize", source, "-o", output, "--rules", "wrong.py", "--only", "drop_factor", status=1).stderr
    assert error.startswith("circlefuse: " + {"in.task": "in.task: a.tflite: ", "a.tflite": "a.tflite: "}[source])
    assert "drop_factor" in error
    assert not list(tmp_path.glob("out*.task")) + list(tmp_path.glob("out/*"))


def test_bundles_nest_only_so_deep(tmp_path, model):
    data = model
    for _ in range(3):
        data = zipped({"inner": data})
    (tmp_path / "in.task").write_bytes(data)
    with circlefuse.limited(nesting=2), pytest.raises(circlefuse.LimitError, match="3 deep"):
        circlefuse.inspect(tmp_path / "in.task")


@pytest.mark.parametrize(
    ("extra", "words"), [(["-o", "o.tflite"], "is a bundle"), (["-o", "o.task", "--trace", "t.json"], "for one model")]
)
def test_what_is_for_one_model_is_refused(cli, tmp_path, model, extra, words):
    (tmp_path / "in.task").write_bytes(zipped({"a.tflite": model}))
    assert words in cli("optimize", "in.task", *extra, status=2).stderr


@pytest.mark.needs("litert_lm_builder")
def test_a_litertlm_file_keeps_its_sections_by_the_makers_reader(tmp_path, testdata, fused):
    import litert_lm_builder as lm

    (tmp_path / "tokenizer").write_bytes(NOTES)
    builder = lm.LitertLmFileBuilder().add_system_metadata(lm.Metadata("Authors", "a test", lm.DType.STRING))
    builder.add_tflite_model(str(testdata / "convnet.tflite"), lm.TfLiteModelType.PREFILL_DECODE, "cpu")
    builder.add_sentencepiece_tokenizer(str(tmp_path / "tokenizer"))
    builder.add_tflite_model(str(testdata / "convnet.tflite"), lm.TfLiteModelType.EMBEDDER)
    with (tmp_path / "in.litertlm").open("wb") as file:
        builder.build(file)
    listing = circlefuse.optimize_bundle(tmp_path / "in.litertlm", tmp_path / "out.litertlm", verify=False)
    assert ["report" in member for member in listing["members"]] == [True, False, True]
    before, after = (tmp_path / name for name in ("before", "after"))
    for name, folder in (("in", before), ("out", after)):
        lm.unpack(str(tmp_path / f"{name}.litertlm"), str(folder))
    expected = {path.name: fused if path.suffix == ".tflite" else path.read_bytes() for path in before.iterdir()}
    assert {path.name: path.read_bytes() for path in after.iterdir()} == expected
    sections = lm.litertlm_peek.read_litertlm_header(str(tmp_path / "out.litertlm"), io.StringIO()).SectionMetadata()
    assert [sections.Objects(index).BeginOffset() % (16 << 10) for index in range(3)] == [0] * 3
    for size in (20, 100, 20_000):
        (tmp_path / "cut.litertlm").write_bytes((tmp_path / "in.litertlm").read_bytes()[:size])
        with pytest.raises(circlefuse.ModelError, match="the bundle cannot be read"):
            circlefuse.inspect(tmp_path / "cut.litertlm")


@pytest.mark.needs("mediapipe")
def test_mediapipe_finds_every_member(tmp_path, model):
    (tmp_path / "in.task").write_bytes(zipped({"a.tflite": model, "notes.txt": NOTES}))
    circlefuse.optimize_bundle(tmp_path / "in.task", tmp_path / "out.task", verify=False)
    done = subprocess.run([sys.executable, "-c", OPEN_AS_HANDS], cwd=tmp_path, capture_output=True, text=True)
    assert "All files in the model asset bundle are: a.tflite, notes.txt." in done.stderr
