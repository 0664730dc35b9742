"A Keras layer for testing that a frozen encoder runs once per example."

from reptile_nb.backend import keras, tf


@keras.saving.register_keras_serializable("tests")
class CountingLayer(keras.layers.Layer):
    "The identity, which records the size of each batch that it is called on."

    row_counts = []

    def call(self, x):
        tf.numpy_function(lambda rows: self.row_counts.append(len(rows)), [x], [])
        return x

    def compute_output_shape(self, input_shape):
        return input_shape
