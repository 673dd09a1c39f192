import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"

import keras  # noqa: E402
import pytest  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    keras.config.set_image_data_format("channels_last")
