import keras
import pytest

from keras_ctx._fast_layers import BatchNormalization
from tests.helpers import assert_same_weights, normal, predict


@pytest.mark.every_backend
@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize(
    ("shape", "policy", "limit"),
    [
        ((3, 4, 5, 6), "float32", 1e-5),
        ((1, 1, 1, 6), "float32", 1e-4),
        ((3, 4, 5, 6), "mixed_bfloat16", 5e-2),
        ((3, 4, 5, 6), "mixed_float16", 1e-2),
    ],
)
def test_matches_keras_in_training_and_inference(shape, policy, limit, trainable):
    def train(kind):
        norm = kind(momentum=0.5, trainable=trainable, dtype=policy)
        model = keras.Sequential([keras.Input(shape[1:]), keras.layers.Dense(6), norm])
        model.layers[0].kernel.assign(normal(6, 6) / 3)
        model.compile("sgd", "mse", run_eagerly=keras.backend.backend() != "jax")
        for seed in range(2):
            model.train_on_batch(normal(*shape, seed=seed), normal(*shape, seed=9))
        return [*model.get_weights(), predict(model, normal(*shape))]

    assert_same_weights(train(BatchNormalization), train(keras.layers.BatchNormalization), limit)
