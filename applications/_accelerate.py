"""Turns on TensorFlow's oneDNN kernels. Import it before Keras, and only to train.

TensorFlow leaves them off on some x86 CPUs. There they train faster, but convolve a batch of one
image a hundred times more slowly.
"""

import os
import platform

if platform.machine() == "x86_64":
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
