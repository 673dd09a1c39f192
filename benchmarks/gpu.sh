#!/usr/bin/env bash
# Every GPU check, on a machine with Keras, JAX, PyTorch and pytest. TensorFlow is not needed.
#
#   benchmarks/gpu.sh [tests] [blocks] [models] [dense DATA] [cifar DATA]
#
# With no arguments it runs the first three. DATA is in any form that data.load takes: masks or
# boxes with a test split for dense, whose speed part needs torchvision, and CIFAR-100 for cifar.
# VARIANTS names other rows of benchmarks/accuracy.py for the last part.
# Logs and runs go to $OUT, by default runs/gpu.
set -uo pipefail
cd "$(dirname "$0")/.."
export KERAS_BACKEND="${KERAS_BACKEND:-jax}" XLA_PYTHON_CLIENT_PREALLOCATE=false
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
out="${OUT:-runs/gpu}"
mkdir -p "$out"
status=0

log() {
    local name="$1"
    shift
    "$@" 2>&1 | tee -a "$out/$name.log" || status=1
}

[ $# -gt 0 ] || set -- tests blocks models
while [ $# -gt 0 ]; do
    case "$1" in
    tests) # the float32 limit of 1e-4 is for true float32, so TF32 is off
        NVIDIA_TF32_OVERRIDE=0 JAX_DEFAULT_MATMUL_PRECISION=highest \
            log tests python -m pytest -q tests/test_block_contract.py tests/test_fast_forms.py
        ;;
    blocks)
        log blocks python -m benchmarks.blocks --floors
        log blocks python -m benchmarks.blocks --floors --policy mixed_bfloat16
        log blocks python -m benchmarks.blocks c3 --spread 40 --policy mixed_bfloat16
        log blocks python -m benchmarks.blocks --inference
        ;;
    models)
        log models python -m benchmarks.models twins blocks --batch 64
        log models python -m benchmarks.training --steps 96 --bfloat16
        ;;
    dense)
        shift
        log dense python -m benchmarks.dense_speed "$1"
        log dense python -m benchmarks.dense "$1" --blocks plain c3 mscam --output "$out/dense"
        ;;
    cifar) # fifteen runs at once; each resumes if it is cut short
        shift
        gpu="one $(nvidia-smi --query-gpu=name --format=csv,noheader | head -1)"
        for seed in 0 1 2; do
            for variant in ${VARIANTS:-plain mscam_wide c3 se mscam}; do
                python -m benchmarks.accuracy train "$1" "$variant" --seeds "$seed" \
                    --hardware "$gpu" --output "$out" >>"$out/$variant-seed$seed.log" 2>&1 &
            done
        done
        for job in $(jobs -p); do wait "$job" || status=1; done
        log cifar python -m benchmarks.accuracy table
        cp -r benchmarks/accuracy.json keras_ctx/applications/cifar100 "$out"
        ;;
    *)
        echo "Unknown part: $1" >&2
        exit 2
        ;;
    esac
    shift
done
exit "$status"
