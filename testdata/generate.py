"""Make the models in this folder with the TensorFlow converter.

    pip install ".[tensorflow]" && python testdata/generate.py

The weights are random and seeded; nothing is trained.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

FOLDER = Path(__file__).parent
SEED = 2026
IMAGE = (32, 32, 3)


def convnet() -> keras.Model:
    """Batch norm after the activation, which the converter leaves as a MUL and an ADD."""
    x = image = keras.Input(IMAGE, batch_size=1, name="image")
    for i, (filters, stride) in enumerate([(8, 2), (16, 1), (16, 2), (32, 1)], 1):
        x = layers.Conv2D(filters, 3, stride, activation="relu", name=f"conv{i}")(x)
        x = layers.BatchNormalization(name=f"norm{i}")(x)
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    x = layers.Dense(32, activation="relu", name="hidden")(x)
    x = layers.BatchNormalization(name="norm5")(x)
    return _with_statistics(keras.Model(image, layers.Dense(10, name="logits")(x), name="convnet"))


def resnet() -> keras.Model:
    """Any batch size; a projection shortcut, and shortcuts around single convolutions."""

    def conv_norm(x: keras.KerasTensor, filters: int, size: int, stride: int, name: str) -> keras.KerasTensor:
        x = layers.Conv2D(filters, size, stride, "same", use_bias=False, name=name)(x)
        return layers.BatchNormalization(name=f"{name}_norm")(x)

    def join(a: keras.KerasTensor, b: keras.KerasTensor, name: str) -> keras.KerasTensor:
        return layers.ReLU(name=f"{name}_relu")(layers.Add(name=name)([a, b]))

    image = keras.Input(IMAGE, name="image")
    x = layers.ReLU(name="stem_relu")(conv_norm(image, 16, 3, 2, "stem"))
    x = join(conv_norm(x, 16, 3, 1, "wide"), x, "identity")
    x = join(conv_norm(x, 32, 3, 2, "down"), conv_norm(x, 32, 1, 2, "shortcut"), "projection")
    inner = layers.ReLU(name="expand_relu")(conv_norm(x, 32, 1, 1, "expand"))
    x = join(conv_norm(inner, 32, 1, 1, "project"), x, "bottleneck")
    x = join(conv_norm(x, 32, 1, 1, "mix"), x, "pointwise")
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    return _with_statistics(keras.Model(image, layers.Dense(10, name="logits")(x), name="resnet"))


class Stateful(tf.Module):
    """Two signatures that share a variable; one of them loops."""

    def __init__(self) -> None:
        rng = np.random.default_rng(SEED)
        self.weights = rng.normal(0, 0.25, (2, 16, 16)).astype(np.float32)
        self.scale, self.shift = rng.uniform(-1.5, 1.5, (2, 16)).astype(np.float32)
        self.total = tf.Variable(tf.zeros((1, 16)), name="total")

    def _layer(self, x: tf.Tensor, index: int) -> tf.Tensor:
        return tf.matmul(tf.tanh(x) * self.scale + self.shift, self.weights[index])

    @tf.function(input_signature=[tf.TensorSpec((1, 16), name="x")])
    def accumulate(self, x: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"total": self.total.assign_add(self._layer(x, 0))}

    @tf.function(input_signature=[tf.TensorSpec((1, 16), name="x")])
    def iterate(self, x: tf.Tensor) -> dict[str, tf.Tensor]:
        _, y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, self._layer(y, 1)), (0, x + self.total))
        return {"y": y}


def _with_statistics(model: keras.Model) -> keras.Model:
    """A fresh batch norm is the identity and a fresh bias is zero, which would hide mistakes."""
    rng = np.random.default_rng(SEED)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        elif weight.name != "kernel":
            weight.assign(rng.normal(0, 0.2, weight.shape))
    return model


def _calibration_images() -> Iterator[list[np.ndarray]]:
    for image in np.random.default_rng(SEED).standard_normal((64, 1, *IMAGE), np.float32):
        yield [image]


def _converted(model: keras.Model, precision: str = "float32") -> bytes:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if precision != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if precision == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if precision == "int8":
        converter.representative_dataset = _calibration_images
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


def _converted_signatures(module: Stateful) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, {"accumulate": module.accumulate, "iterate": module.iterate})
        return tf.lite.TFLiteConverter.from_saved_model(folder, ["accumulate", "iterate"]).convert()


def main() -> None:
    keras.utils.set_random_seed(SEED)
    net = convnet()
    models = {
        "convnet": _converted(net),
        **{f"convnet_{precision}": _converted(net, precision) for precision in ("float16", "dynamic", "int8")},
        "resnet": _converted(resnet()),
        "stateful": _converted_signatures(Stateful()),
    }
    for name, content in models.items():
        (FOLDER / f"{name}.tflite").write_bytes(content)


if __name__ == "__main__":
    main()
