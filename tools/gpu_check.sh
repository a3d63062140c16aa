#!/usr/bin/env bash
# Builds for the PyTorch that is installed, with no network, and then tests and races on the card.
# With PJRT_DEVICE=CPU it rehearses on XLA's CPU plugin.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python3}")
work=$PWD/build/gpu-check
parts=$(($(nproc) < 8 ? $(nproc) : 8))

cmake -S . -B "$work/extension" -G Ninja -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$python"
cmake --build "$work/extension"
rm -rf "$work/site"
cp -r python "$work/site"
cmake --install "$work/extension" --prefix "$work/site"

export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} TARRY_CACHE_DIR=$work/cache
export TARRY_BACKEND=pjrt PJRT_DEVICE=${PJRT_DEVICE:-CUDA}
"$python" -m tarry info
status=0
seq 0 $((parts - 1)) | xargs -P "$parts" -I {} "$python" tests/gpu/on_the_card.py --part {} --of "$parts" || status=1
rehearse=()
[[ ${PJRT_DEVICE^^} == CPU ]] && rehearse=(--rehearse)
"$python" bench/gpu_race.py "${rehearse[@]}" || status=1
exit $status
