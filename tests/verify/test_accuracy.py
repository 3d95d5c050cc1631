"""Agreement and accuracy on the user's samples."""

import json

import numpy as np
import pytest

import circlefuse
from circlefuse import ops
from circlefuse.ir import Const
from circlefuse.testing import model_of, tensor
from tests.edit.support import validate

# The first two classes are so close in the last sample that a nudge of 1e-5 decides.
X = np.array([[3, 0, 1], [0, 2, 1], [0, 1, 5], [1, 1 - 5e-6, 0]], np.float32)
Y = np.array([0, 1, 1, 0])


def classifier(nudge=0.0, batch=1):
    return model_of(ops.Add(tensor(batch, 3), Const([0, nudge, 0.0])))


def accuracy(**options):
    return circlefuse.compare(classifier(), classifier(1e-5), **{"inputs": X} | options).accuracy


def test_scores_agree_by_their_top_class_and_images_by_their_cosine():
    (scores,) = accuracy().outputs
    assert (scores.top_1, scores.cosine) == (0.75, pytest.approx(1))
    a, b = (model_of(ops.Mul(tensor(1, 2, 2), Const(np.array(c, float)))) for c in ([1, 1], [1, 0]))
    (image,) = circlefuse.compare(a, b, inputs=np.ones((3, 1, 2, 2), np.float32)).accuracy.outputs
    assert (image.top_1, image.cosine) == (None, pytest.approx(0.5**0.5))
    assert circlefuse.compare(a, a).accuracy is None


@pytest.mark.parametrize("labels", [Y, Y[:, None], np.eye(3)[Y], Y.tolist()])
def test_both_accuracies_are_reported(labels):
    found = accuracy(labels=labels)
    assert (found.samples, found.before, found.after) == (4, 0.75, 0.5)


@pytest.mark.parametrize(
    "text",
    [
        b"0\n1\n1\n0\n",
        b'\xef\xbb\xbf0\r\n"1"\r\n1.0\r\n  \r\n 0',
        b"0,1,1,0",
        b"0 1  1 0\n",
        "0\r\n1\r\n1\r\n0\r\n".encode("utf-16"),
        b"# by numpy\n0.0e+00\n1.0e+00\n1.0e+00\n0.0e+00\n",
        b"\xef\xbb\xbflabel\r\n0\r\n\r\n1\r\n1\r\n0\r\n",
        b",0\n0,0\n1,1\n2,1\n3,0\n",
        b"id;label\n1;0\n2;1\n3;1\n4;0\n",
        b'file,class\n"a, b.png",0\ncaf\xe9.png,1\nc.png,1\nd.png,0\n',
        b"a.jpg 0\nb.jpg 1\nc.jpg 1\nd.jpg 0\n",
        b"cat\tdog\tfox\n1\t0\t0\n0\t1\t0\n0\t1\t0\n1\t0\t0\n",
    ],
)
def test_labels_as_people_save_them(tmp_path, text):
    (tmp_path / "y.txt").write_bytes(text)
    assert accuracy(labels=tmp_path / "y.txt").before == 0.75


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "the file is empty"),
        ("cat\ndog\ndog\ncat", "there is none in 'cat'"),
        ("label\n0\n1\nn/a\n0", "'n/a' is unlike the last line"),
        ("label\n0\n1\n1", r"4 class numbers .*; y.txt has the shape \[3\]"),
        ("7,0\n3,1\n5,1\n9,0", r"has the shape \[4, 2\]"),
        ("0\n1\n1e30\n0", "4 class numbers from 0"),
    ],
)
def test_labels_that_cannot_be_read_say_why(tmp_path, text, words):
    (tmp_path / "y.txt").write_text(text)
    with pytest.raises(circlefuse.UsageError, match=words):
        accuracy(labels=tmp_path / "y.txt")


def test_rows_of_a_batch_are_samples_and_one_unit_is_a_threshold():
    batched = circlefuse.compare(classifier(batch=2), classifier(batch=2), inputs=X.reshape(2, 2, 3), labels=Y)
    assert (batched.accuracy.samples, batched.accuracy.after) == (4, 0.75)
    unit, x = model_of(ops.Logistic(tensor(1, 1))), np.array([[-2], [3], [1], [1]], np.float32)
    assert circlefuse.compare(unit, unit, inputs=x, labels=Y).accuracy.before == 0.75


def test_labels_belong_to_the_output_that_gets_them_right():
    x = tensor(1, 3)
    model = model_of([ops.Sum(x, ops.vector([1]), keep_dims=True), ops.Neg(x), ops.Softmax(x)])
    found = circlefuse.compare(model, model, inputs=X, labels=[0, 1, 2, 0]).accuracy
    assert (found.output, found.before) == (model.graphs[0].outputs[2].name, 1)


def test_a_class_may_be_given_as_a_float_but_one_probability_has_only_two():
    x, values = tensor(1, 1), np.array([[0.2], [1.5], [2.5], [2.1]], np.float32)
    floor, unit = model_of(ops.Floor(x)), model_of(ops.Logistic(x))
    assert circlefuse.compare(floor, floor, inputs=values, labels=[0, 1, 2, 1]).accuracy.before == 0.75
    with pytest.raises(circlefuse.UsageError, match="has 2 classes"):
        circlefuse.compare(unit, unit, inputs=values, labels=[0, 1, 2, 1])


@pytest.mark.parametrize("units", [1, 3])
def test_nan_is_no_class_and_no_drop_from_nothing_is_not_a_pass(units):
    model = model_of(ops.Sqrt(tensor(1, units)))
    verification = circlefuse.compare(model, model, inputs=-1 - X[:, :units], labels=[0] * 4, max_accuracy_drop=1)
    [agreement] = verification.accuracy.outputs
    assert (agreement.top_1 or 0, agreement.cosine, verification.accuracy.before) == (0, 0, 0)
    assert (verification.model[-1].subject, verification.model[-1].status) == ("the accuracy", "inconclusive")


def test_a_drop_past_the_limit_is_a_mismatch_and_the_arrays_are_named(cli, tmp_path):
    circlefuse.save(classifier(), tmp_path / "a.tflite")
    circlefuse.save(classifier(1e-5), tmp_path / "b.tflite")
    np.savez(tmp_path / "data.npz", x_train=-X, y_train=Y[::-1], x_test=X, y_test=Y)
    command = "verify", "a.tflite", "b.tflite", "--inputs", "data.npz", "--labels", "data.npz", "--max-accuracy-drop"
    shown = cli(*command, "24", status=1).stdout
    assert "Mismatch: the accuracy" in shown
    assert all(word in shown for word in ("x_test", "y_test", "75.00%", "50.00%"))
    validate(json.loads(cli(*command, "25", "--json").stdout), "verification")


def test_optimize_refuses_a_result_that_loses_accuracy():
    from circlefuse.authoring import Match, rule

    @rule
    def drop_tiny_shift(op: ops.Add, m: Match):
        return op.a

    source = model_of(ops.Tanh(ops.Add(tensor(1, 3), Const([0, 1e-5, 0.0]))))
    options = {"rules": [drop_tiny_shift], "inputs": X, "labels": [0, 1, 1, 1]}
    report = circlefuse.optimize(source, **options).report()
    validate(report, "report")
    assert [report["verification"]["accuracy"][side] for side in ("before", "after")] == [0.75, 0.5]
    with pytest.raises(circlefuse.VerificationError, match=r"-25\.00 points"):
        circlefuse.optimize(source, max_accuracy_drop=1, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labels": Y[:3]}, "one array of 4 class numbers"),
        ({"labels": Y + 0.5}, "one array of 4 class numbers"),
        ({"labels": Y + 2}, "a label is 3"),
        ({"labels": "missing.txt"}, "cannot read the labels"),
        ({"labels": __file__}, "a class number on each line"),
        ({"labels": Y, "inputs": None}, "needs --inputs"),
        ({"max_accuracy_drop": 1}, "needs --labels"),
        ({"inputs": {"left": X, "right": X}}, "no array for the input"),
    ],
)
def test_what_cannot_be_measured_is_an_error(options, words):
    with pytest.raises(circlefuse.UsageError, match=words):
        accuracy(**options)
