#!/usr/bin/env bash
# The C++ tests and the stress cases under ASan and UBSan, and the executor's tests under TSan.
# Generated kernels are not instrumented.
set -euo pipefail
cd "$(dirname "$0")/.."

build() {
  cmake -S . -B "build/$1" -G Ninja -DTARRY_TESTS=ON "-DTARRY_EXTENSION=$3" \
    "-DPython_EXECUTABLE=$(command -v python)" \
    "-DCMAKE_CXX_FLAGS=-O0 -g1 -Wno-tsan -fsanitize=$2 -fno-sanitize=vptr -fno-sanitize-recover=all"
  cmake --build "build/$1" --target all tarry_tests
}

build thread thread OFF
# TSan's runtime cannot map its shadow under the widest address randomisation.
setarch -R build/thread/tests/cpp/tarry_tests --gtest_brief=1 --gtest_filter='Executor*' --gtest_repeat=20

build address address,undefined ON
build/address/tests/cpp/tarry_tests --gtest_brief=1

package=build/address/package
rm -rf "$package"
mkdir -p "$package"
cp -rL python/tarry python/_tarry "$package"
rm -f "$package"/_tarry/*.so
cp build/address/_C*.so build/address/_built_for.py "$package/_tarry"
# Without `site`, an editable install cannot take the place of this copy. CPython leaks by design.
PYTHONPATH="$PWD/$package:$(python -c 'import site; print(*site.getsitepackages(), sep=":")')" \
  LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 \
  python -S -m pytest -q -p no:xdist tests/python/{stress,device/test_recovery.py} \
  -k "not out_of_memory"
