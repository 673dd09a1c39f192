"""`keras-ctx compare`, as a script. See `--help`."""

import runpy
import sys

sys.argv[:1] = ["keras-ctx", "compare"]
runpy.run_module("keras_ctx", run_name="__main__")
