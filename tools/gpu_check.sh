#!/usr/bin/env bash
# gpu_check.sh [build] [check] [race]: by default all three, and none needs a network.
#
#   build  builds for the PyTorch that is installed, into build/gpu-check
#   check  compares the card's results with eager's on the CPU
#   race   times training beside eager CUDA and Inductor
#
# With PJRT_DEVICE=CPU it rehearses on XLA's CPU plugin.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python3}")
work=$PWD/build/gpu-check
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 TARRY_CACHE_DIR=$work/cache
export TARRY_BACKEND=pjrt PJRT_DEVICE=${PJRT_DEVICE:-CUDA} HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1

build() {
  cmake -S . -B "$work/extension" -G Ninja -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$python" &&
    cmake --build "$work/extension" &&
    rm -rf "$work/site" &&
    cp -r python "$work/site" &&
    cmake --install "$work/extension" --prefix "$work/site" &&
    "$python" -m tarry info
}

check() {
  OMP_NUM_THREADS=1 "$python" -m pytest -q --tb=short -n "$(nproc)" --dist worksteal \
    tests/gpu/card tests/python/ops/test_ops.py \
    tests/python/stress/test_stress_cases.py::test_first_compiled_and_cached_runs_match_eager
}

race() {
  "$python" bench/gpu_race.py $([[ ${PJRT_DEVICE^^} == CPU ]] && echo --rehearse)
}

(($#)) || set -- build check race
for stage in "${@,,}"; do
  [[ $stage =~ ^(build|check|race)$ ]] || { echo "$stage is not build, check or race" >&2; exit 2; }
done
status=0
for stage in "${@,,}"; do
  [[ $stage == build || -d $work/site ]] || { echo "Run $0 build first" >&2; exit 2; }
  start=$SECONDS
  "$stage" || status=1
  echo "$stage took $((SECONDS - start)) s"
  [[ $stage != build ]] || ((status == 0)) || exit 1
done
exit $status
