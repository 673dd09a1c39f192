#!/usr/bin/env bash
# Every GPU check, on a machine with Keras, JAX, PyTorch and pytest-xdist. TensorFlow is not needed.
#
#   benchmarks/gpu.sh [tests] [blocks] [training] [models] [dense DATA] [cifar DATA]
#
# With no arguments it runs the first four. DATA is in any form that data.load takes: masks or
# boxes with a test split for dense, whose speed part needs torchvision, and CIFAR-100 for cifar.
# RUNS lists other rows of benchmarks/accuracy.py for that part, each as VARIANT:SEED.
# JOBS is how many runs or tests share the GPU. Logs and runs go to $OUT, by default runs/gpu.
set -uo pipefail
cd "$(dirname "$0")/.."
out="${OUT:-runs/gpu}" jobs="${JOBS:-$(nproc)}" status=0
export KERAS_BACKEND="${KERAS_BACKEND:-jax}" XLA_PYTHON_CLIENT_PREALLOCATE=false
export JAX_COMPILATION_CACHE_DIR="${JAX_COMPILATION_CACHE_DIR:-$out/compiled}"
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
mkdir -p "$out"

log() {
    local name="$1"
    shift
    "$@" 2>&1 | tee -a "$out/$name.log" || status=1
}

# Start a benchmark that compiles beside the others and is timed alone. See `timing.alone`.
in_turn() {
    (
        flock --shared 9
        BENCHMARK_TURNS=9 log "$@"
        exit "$status"
    ) 9>>"$out/turns.lock" &
    started+=($!)
}

settle() {
    for job in "${started[@]}"; do wait "$job" || status=1; done
    started=()
}

started=()
[ $# -gt 0 ] || set -- tests blocks training models
while [ $# -gt 0 ]; do
    [[ "$1" =~ ^(blocks|training)$ ]] || settle
    case "$1" in
    tests) # the float32 limit of 1e-4 is for true float32, so TF32 is off
        NVIDIA_TF32_OVERRIDE=0 JAX_DEFAULT_MATMUL_PRECISION=highest XLA_FLAGS="${XLA_FLAGS-}" \
            log tests python -m pytest -q -n "$jobs" tests/test_{fast_forms,block_contract}.py
        ;;
    blocks)
        for shape in "c3 "{"128 8 64","256 28 128","256 28 512"} "mssam "{"128 16 128","64 56 64"} \
            "mscam 128 "{"16 32","56 256","28 512","14 1024","7 2048"}; do
            read -r block batch side channels <<<"$shape"
            in_turn blocks python -m benchmarks.blocks "$block" --no-memory \
                --shape "$batch" "$side" "$channels" --policy mixed_bfloat16
        done
        ;;
    training)
        in_turn training python -m benchmarks.training --steps 96 --bfloat16
        ;;
    models)
        log models python -m benchmarks.models twins blocks --batch 64
        ;;
    dense)
        shift
        log dense python -m benchmarks.dense_speed "$1"
        log dense python -m benchmarks.dense "$1" --blocks plain c3 mscam --output "$out/dense"
        ;;
    cifar) # each run resumes if it is cut short
        shift
        gpu="one $(nvidia-smi --query-gpu=name --format=csv,noheader | head -1)"
        for run in ${RUNS:-$(echo {plain,mscam_wide,c3,se,mscam}:{0,1,2})}; do
            while [ "$(jobs -rp | wc -l)" -ge "$jobs" ]; do sleep 1; done
            python -m benchmarks.accuracy train "$1" "${run%:*}" --seeds "${run#*:}" \
                --hardware "$gpu" --output "$out" >>"$out/${run/:/-seed}.log" 2>&1 &
            started+=($!)
        done
        settle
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
settle
exit "$status"
