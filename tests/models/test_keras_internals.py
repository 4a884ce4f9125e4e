"""The private Keras and keras-hub APIs in use. A failure here means that an upgrade changed one."""

import keras

from keras_ese.models.keras_internals import (
    get_consumers,
    get_producer,
    get_variable_index,
    is_mobilenet_block,
)


def test_get_producer_returns_layer_that_output_tensor():
    layer = keras.layers.Dense(2)
    assert get_producer(layer(keras.Input((3,)))) is layer


def test_get_consumers_returns_each_layer_called_on_output():
    producer, first, second = (keras.layers.Dense(2) for _ in range(3))
    x = producer(keras.Input((3,)))
    first(x)
    second(x)
    assert get_consumers(producer) == [first, second]
    assert get_consumers(first) == []


def test_get_variable_index_accepts_keras_and_tensorflow_variables():
    variables = [keras.Variable("zeros", shape=(2,)) for _ in range(3)]
    optimizer = keras.optimizers.Muon()
    optimizer.build(variables)
    for index, variable in enumerate(variables):
        assert get_variable_index(optimizer, variable) == index
        assert get_variable_index(optimizer, variable.value) == index


def test_is_mobilenet_block_matches_blocks_but_not_builtin_layers(mobilenet_backbone):
    blocks = [layer for layer in mobilenet_backbone.layers if layer.name.startswith("block")]
    assert blocks
    assert all(map(is_mobilenet_block, blocks))
    assert not is_mobilenet_block(keras.layers.Conv2D(1, 1))
