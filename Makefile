# Every target sets up what it needs in .venv.
PYTHON ?= python3
JOBS ?= $(shell nproc)
comma := ,
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CXX_FILES = $(shell find src tests examples -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.hpp')
BUILD_INPUTS = $(shell find src cmake -type f) $(shell find python -type d ! -name __pycache__) \
               CMakeLists.txt

.PHONY: build demo test test-cpp test-python test-backends test-compat test-libtarry \
        test-stand-in test-arm test-arm-quick sweep sweep-arm conformance sanitize fuzz gpu-compile gpu-check releases \
        wheels cliffs bench race lint docs format clean

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb')) \
	    ['build-system']['requires'], sep='\n')" > .venv/build-requirements.txt
	$(BIN)/pip install --quiet -r .venv/build-requirements.txt cmake ninja torch==2.13.0
	touch $@

.venv/built: .venv/ready $(BUILD_INPUTS)
	@echo "Building Tarry. The first build takes a few minutes."
	$(BIN)/pip install --quiet --no-build-isolation --config-settings build-dir=build/extension \
	    --config-settings cmake.define.TARRY_TESTS=ON --editable ".[dev,examples]"
	touch $@

build: .venv/built

demo: build
	$(BIN)/python examples/train_bert.py $(ARGS)

test: build
	@for part in cpp python backends compat libtarry stand-in arm-quick; do \
	  start=$$(date +%s); $(MAKE) --no-print-directory test-$$part || exit; \
	  echo "make test-$$part took $$(($$(date +%s) - start)) s"; \
	done

# The C++ tests link the core that the extension has built.
test-cpp: build
	cmake --build build/extension --target tarry_tests
	build/extension/tests/cpp/tarry_tests --gtest_brief=1

# Threads that spin would take the cores from the other workers.
PYTEST = OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n $(JOBS) --dist worksteal
RANDOM_PROGRAMS = OMP_WAIT_POLICY=PASSIVE $(BIN)/python tests/python/random_programs.py --jobs $(JOBS)

test-python: build
	$(PYTEST) $(ARGS)
	$(BIN)/pytest -q tests/conformance
	$(BIN)/python tests/conformance/run.py --sample 150 --jobs $(JOBS)

# pyproject.toml says what each marker means.
test-backends: build
	TARRY_ASYNC=1 $(PYTEST) -m asynchronous
	TARRY_BACKEND=pjrt $(PYTEST) -m every_backend
	TARRY_BACKEND=pjrt CPU_NUM_DEVICES=4 $(PYTEST) -m four_devices
	TARRY_BACKEND=pjrt $(RANDOM_PROGRAMS) 0 60 --jit always

# Apart from the others, because transformers picks the device wherever torch_xla can be imported.
test-compat: build
	$(PYTEST) tests/compat
	CPU_NUM_DEVICES=4 $(PYTEST) tests/compat -m four_devices

# $(1) is the folder, $(2) the sanitizers, and $(3) more for CMake.
sanitized = cmake -S . -B $(1) -G Ninja -DTARRY_EXTENSION=OFF -DTARRY_LIBTARRY_TESTS=ON $(3) \
    "-DCMAKE_C_FLAGS=-fsanitize=address" \
    "-DCMAKE_CXX_FLAGS=-g1 -D_GLIBCXX_ASSERTIONS -fsanitize=$(2) -fno-sanitize-recover=all"

test-libtarry: build
	$(call sanitized,build/asan,address$(comma)undefined)
	cmake --build build/asan --target api_test fuzz_loader generate
	$(PYTEST) tests/libtarry $(ARGS)

test-stand-in: build build/cuda-plugin
	$(PYTEST) tests/gpu/stand_in $(ARGS)

# These programs run under QEMU. Their JIT is this machine's, and so needs no emulated Python.
test-arm-quick test-arm: build
	$(BIN)/python tools/arm.py tools
	cmake -S . -B build/arm/core -G Ninja --toolchain cmake/aarch64-linux-gnu.cmake \
	    -DCMAKE_BUILD_TYPE=Release -DTARRY_EXTENSION=OFF -DTARRY_TESTS=ON -DPython_EXECUTABLE=$(BIN)/python
	cmake --build build/arm/core --target tarry-run tarry_tests
	cmake --build build/extension --target print_kernels
	$(PYTEST) tests/arm $(if $(filter test-arm,$@),--sweep) $(ARGS)

build/arm/venv/ready: pyproject.toml | .venv/ready
	$(BIN)/python tools/arm.py tools
	$(BIN)/python tools/arm.py python
	touch $@

# The whole product, with an emulated Python and PyTorch.
sweep-arm: build/arm/venv/ready
	$(BIN)/python tools/arm.py tarry
	OMP_WAIT_POLICY=PASSIVE build/arm/venv/bin/python -m pytest -q -n $(JOBS) --dist worksteal \
	    $(or $(ARGS),$(EMULATED))

EMULATED = tests/python/ops tests/python/stress/test_stress_cases.py \
           $(patsubst %,tests/python/engine/test_%.py,decoding low_precision matmuls quantization) \
           tests/python/standalone/test_compiled_files.py::test_a_file_of_version_1_runs

# It needs Clang 19 or later, with its run-time libraries. ARGS go to libFuzzer.
CLANG ?= clang++
fuzz: build
	$(call sanitized,build/fuzz,fuzzer-no-link$(comma)address$(comma)undefined -O1,-DCMAKE_CXX_COMPILER=$(CLANG))
	cmake --build build/fuzz --target fuzz_loader
	cd tests/python && $(BIN)/python random_sizes.py 0 12 --keep ../../build/fuzz/corpus
	cd build/fuzz && tests/libtarry/fuzz_loader corpus -max_len=400000 -max_total_time=600 $(ARGS)

.venv/frameworks: .venv/built
	$(BIN)/pip install --quiet fastapi ipykernel lightning nbclient openai sentence-transformers \
	    trl uvicorn
	touch $@

# The long forms of the seeded tests, and the tests of load, of installing and of other libraries.
# TENTH, from 0 to 9, runs that tenth of them. It leaves out compiling for H100s, and PyTorch for
# Arm, which is five gigabytes.
SWEEP = $(PYTEST) $(if $(TENTH),--tenth $(TENTH))
seeds = $(if $(TENTH),$$(($(1) * $(TENTH) / 10)) $$(($(1) * ($(TENTH) + 1) / 10)),0 $(1))

sweep: .venv/frameworks build/cuda-plugin
	$(SWEEP) --sweep $(if $(TENTH),-m sweep) $(ARGS)
	$(SWEEP) --sweep tests/compat
	$(SWEEP) --sweep tests/libtarry -m sweep
	$(SWEEP) --sweep tests/gpu/stand_in -m sweep
	TARRY_ASYNC=1 $(SWEEP) -m every_backend
	TARRY_BACKEND=pjrt $(SWEEP) -m pjrt_in_sweep
	$(if $(TENTH),,$(COMPILE_FOR_H100) -m sweep)
	$(RANDOM_PROGRAMS) $(call seeds,20000)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python tests/python/random_captures.py $(call seeds,20000) --jobs $(JOBS)
	TARRY_ASYNC=1 $(RANDOM_PROGRAMS) $(call seeds,2000)
	TARRY_BACKEND=pjrt $(RANDOM_PROGRAMS) $(call seeds,2000) --jit always
	TARRY_BACKEND=pjrt CPU_NUM_DEVICES=4 $(RANDOM_PROGRAMS) $(call seeds,5000) --kind meshes
	$(if $(TENTH),,$(MAKE) --no-print-directory test-arm sweep-arm ARGS=)

# Apart from .venv, where JAX would find it.
build/cuda-plugin: | .venv/ready
	$(BIN)/pip install --quiet --target $@ "jax-cuda13-pjrt>=0.11,<0.12" "nvidia-cuda-nvcc>=13,<14"

COMPILE_FOR_H100 = PYTHONPATH=build/cuda-plugin $(PYTEST) tests/gpu/compiling

gpu-compile: build build/cuda-plugin
	$(COMPILE_FOR_H100) $(ARGS)

# This alone uses the Python that it is given, and not .venv.
gpu-check:
	PATH="$(subst $(BIN):,,$(PATH))" PYTHON=$(PYTHON) tools/gpu_check.sh $(ARGS)

.venv/packaging: .venv/ready
	$(BIN)/pip install --quiet auditwheel patchelf uv wheel
	touch $@

releases: .venv/packaging
	$(BIN)/python tools/releases.py $(ARGS)

# On an x86 machine, ARCH=aarch64 builds Arm's.
IS_CROSS = $(filter-out $(shell uname -m),$(ARCH))
wheels: .venv/packaging $(if $(IS_CROSS),build/arm/venv/ready)
	$(BIN)/python tools/wheels.py $(IS_CROSS)

conformance: build
	$(BIN)/python tests/conformance/run.py --jobs $(JOBS) $(ARGS)

sanitize: build
	tools/sanitize.sh

# llama.cpp is compiled for this processor. The last two need nothing more but their telemetry.
.venv/rivals: .venv/built
	$(BIN)/pip install --quiet ctranslate2 deprecated gguf onnx onnxruntime onnxscript \
	    llama-cpp-python
	$(BIN)/pip install --quiet --no-deps openvino "zentorch==2.13.*; platform_machine == 'x86_64'"
	touch $@

.venv/libraries: .venv/built
	$(BIN)/pip install --quiet diffusers stable-baselines3 torch_geometric torchmetrics
	touch $@

cliffs: .venv/libraries
	$(BIN)/python bench/cliffs.py
	$(BIN)/python bench/race.py --module user_workloads
	$(BIN)/python bench/op_cliffs.py $(ARGS)

bench: .venv/rivals .venv/libraries
	$(BIN)/python bench/tables.py $(ARGS)

# Beside eager PyTorch and Inductor alone, which needs nothing more.
race: build
	$(BIN)/python bench/limits.py
	$(BIN)/python bench/race.py -c eager,inductor,lazy,captured $(ARGS)

lint: build build/cuda-plugin
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python tools/tidy.py --jobs $(JOBS) build/extension
	$(BIN)/clang-tidy --quiet tests/gpu/stand_in/driver.cpp tests/python/pjrt/jaxlib_plugin.cpp -- \
	    -std=c++20 -isystem build/cuda-plugin/nvidia/cu13/include \
	    -isystem $$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")

docs: build
	$(BIN)/python tools/api_reference.py

format: build
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build .venv/built
