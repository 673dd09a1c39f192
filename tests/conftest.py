import importlib.util
import os
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Tests spend their time compiling, so XLA is told not to optimise.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"

# The Triton that comes with CUDA builds of PyTorch crashes if it loads after TensorFlow.
if importlib.util.find_spec("triton"):
    importlib.import_module("triton")

import keras
import pytest


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    with mock.patch.dict(os.environ):  # the command sets some, which later programs would inherit
        yield
    keras.config.set_dtype_policy("float32")
    keras.config.set_image_data_format("channels_last")
