"""`keras-ctx predict`, as a script. See `--help`."""

import runpy
import sys

sys.argv[:1] = ["keras-ctx", "predict"]
runpy.run_module("keras_ctx", run_name="__main__")
