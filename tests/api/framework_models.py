"""Writes the models of test_converting.py into the current folder."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

norm = layers.BatchNormalization()
stack = [layers.Conv2D(16, 3, activation="relu"), norm, layers.Conv2D(16, 3), layers.Dropout(0.5)]
convnet = keras.Sequential([keras.Input((12, 12, 3), name="image"), *stack])
norm.set_weights(rng.uniform(0.5, 1.5, (4, 16)))
convnet.save("convnet.keras")

# Its signal rides on an offset that takes up the whole of an int8 range.
x = keras.Input((4,))
keras.Model(x, layers.ReLU()(x + 5000.0) - 5000.0).save("offset.keras")

zeta, alpha = keras.Input((4,), name="zeta"), keras.Input((4,), name="alpha-1")
difference = layers.Dense(3)(layers.Subtract()([zeta, alpha]))
outputs = {"difference": difference, "label": difference > 0}
keras.Model({"zeta": zeta, "alpha-1": alpha}, outputs).save("two_inputs.keras")

keras.Sequential([keras.Input((5, 4)), layers.LSTM(8, dropout=0.1), layers.Dense(2)]).save("lstm.keras")

marker = Path("ran").absolute()
leaves_a_mark = layers.Lambda(lambda x, path=str(marker): (open(path, "w").close(), x)[1])
keras.Sequential([keras.Input((4,)), leaves_a_mark]).save("lambda.keras")
marker.unlink()

counter = tf.Module()
counter.total = tf.Variable(tf.ones((2, 2)))
matrix = tf.TensorSpec((2, 2), name="x")
add = tf.function(lambda x: {"total": counter.total.assign_add(x)}, input_signature=[matrix])
scaled = tf.function(lambda x: {"y": x * counter.total}, input_signature=[matrix])
tf.saved_model.save(counter, "counter", {"add": add, "scaled": scaled})

tf.saved_model.save(tf.Module(), "determinant", tf.function(lambda x: tf.linalg.det(x), input_signature=[matrix]))
