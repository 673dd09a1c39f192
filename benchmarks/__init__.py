"""Benchmarks. Run each as a module, from the top of the repository."""

import os

# The PyTorch peer shares the GPU, so the other backends must not reserve all of it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
