# Every target sets up what it needs in .venv.
PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CXX_FILES = $(shell find src tests -name '*.cpp' -o -name '*.h')
BUILD_INPUTS = $(shell find src cmake -type f) $(shell find python -type d ! -name __pycache__) \
               CMakeLists.txt

.PHONY: build demo test test-cpp test-python test-backends test-compat sweep conformance sanitize \
        gpu-compile gpu-check releases wheels rivals cliffs bench lint format clean

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb')) \
	    ['build-system']['requires'], sep='\n')" > .venv/build-requirements.txt
	$(BIN)/pip install --quiet -r .venv/build-requirements.txt cmake ninja torch==2.13.0 \
	    "llvmlite>=0.50,<0.51"
	touch $@

.venv/built: .venv/ready $(BUILD_INPUTS)
	@echo "Building Tarry. The first build takes a few minutes."
	$(BIN)/pip install --quiet --no-build-isolation --config-settings build-dir=build/extension \
	    --editable ".[dev,examples]"
	touch $@

build: .venv/built

demo: build
	$(BIN)/python examples/train_bert.py $(ARGS)

test: test-cpp test-python test-backends test-compat

build/tests/build.ninja: .venv/ready
	cmake -S . -B build/tests -G Ninja -DTARRY_EXTENSION=OFF -DTARRY_TESTS=ON \
	    -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_CXX_FLAGS="-O0 -D_GLIBCXX_ASSERTIONS"

test-cpp: build/tests/build.ninja
	cmake --build build/tests
	build/tests/tests/cpp/tarry_tests --gtest_brief=1

# Threads that spin would take the cores from the other workers.
PYTEST = OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n $(JOBS) --dist loadfile
RANDOM_PROGRAMS = OMP_WAIT_POLICY=PASSIVE $(BIN)/python tests/python/random_programs.py --jobs $(JOBS)
EVERY_BACKEND = $(addprefix tests/python/test_,$(addsuffix .py, \
    async core_aten dynamo errors export recovery stress_cases threads))

test-python: build
	$(PYTEST) $(ARGS)
	$(BIN)/pytest -q tests/conformance
	$(BIN)/python tests/conformance/run.py --sample 150 --jobs $(JOBS)

test-backends: build
	TARRY_ASYNC=1 $(PYTEST) $(addprefix tests/python/test_,async.py recovery.py threads.py)
	TARRY_BACKEND=pjrt $(PYTEST) $(EVERY_BACKEND) tests/python/test_products.py
	TARRY_BACKEND=pjrt CPU_NUM_DEVICES=4 $(PYTEST) $(addprefix tests/python/test_,accelerator_programs.py sharding.py)
	TARRY_BACKEND=pjrt $(RANDOM_PROGRAMS) 0 60 --jit always

# Apart from the others, because transformers picks the device wherever torch_xla can be imported.
test-compat: build
	$(PYTEST) tests/compat
	CPU_NUM_DEVICES=4 $(PYTEST) tests/compat/test_spmd.py

.venv/frameworks: .venv/built
	$(BIN)/pip install --quiet ipykernel lightning nbclient trl
	touch $@

# The long forms of the seeded tests, and the tests of load, of installing and of other libraries.
sweep: .venv/frameworks build/cuda-plugin
	$(PYTEST) --sweep $(ARGS)
	$(PYTEST) --sweep tests/compat
	TARRY_ASYNC=1 $(PYTEST) $(EVERY_BACKEND)
	TARRY_BACKEND=pjrt $(PYTEST) tests/python/test_ops.py
	$(COMPILE_FOR_H100) -m sweep
	$(RANDOM_PROGRAMS) 0 20000
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python tests/python/random_captures.py 0 20000 --jobs $(JOBS)
	TARRY_ASYNC=1 $(RANDOM_PROGRAMS) 0 2000
	TARRY_BACKEND=pjrt $(RANDOM_PROGRAMS) 0 2000 --jit always
	TARRY_BACKEND=pjrt CPU_NUM_DEVICES=4 $(RANDOM_PROGRAMS) 0 5000 --kind meshes

# Apart from .venv, where JAX would find it.
build/cuda-plugin: | .venv/ready
	$(BIN)/pip install --quiet --target $@ "jax-cuda13-pjrt>=0.11,<0.12" "nvidia-cuda-nvcc>=13,<14"

COMPILE_FOR_H100 = PYTHONPATH=build/cuda-plugin $(PYTEST) --dist load tests/gpu

gpu-compile: build build/cuda-plugin
	$(COMPILE_FOR_H100) $(ARGS)

# This alone uses the Python that it is given, and not .venv.
gpu-check:
	PATH="$(subst $(BIN):,,$(PATH))" PYTHON=$(PYTHON) tools/gpu_check.sh

.venv/packaging: .venv/ready
	$(BIN)/pip install --quiet auditwheel patchelf uv
	touch $@

releases: .venv/packaging
	$(BIN)/python tools/releases.py $(ARGS)

wheels: .venv/packaging
	$(BIN)/python tools/wheels.py

conformance: build
	$(BIN)/python tests/conformance/run.py --jobs $(JOBS) $(ARGS)

sanitize: build
	tools/sanitize.sh

# llama.cpp is compiled for this processor. OpenVINO's only dependency of its own is its telemetry.
.venv/rivals: .venv/built
	$(BIN)/pip install --quiet gguf onnx onnxruntime llama-cpp-python
	$(BIN)/pip install --quiet --no-deps openvino
	touch $@

RIVALS = $(BIN)/python bench/rivals.py
CHAT = $(foreach precision,bf16 int8 int4,llama.cpp:$(precision) captured:$(precision))
BERT = openvino:bf16 lazy:bf16 frozen:bf16 onnxruntime:int8 lazy:int8 frozen:int8 lazy:f32

rivals: .venv/rivals
	$(BIN)/python bench/limits.py
	$(RIVALS) chat $(CHAT) eager:bf16 lazy:bf16 --json build/chat.json
	$(BIN)/python bench/chart.py build/chat.json build/speed.svg
	$(RIVALS) chat_large $(CHAT) --rounds 3
	$(RIVALS) bert1 $(BERT)
	$(RIVALS) bert8 $(BERT)
	$(RIVALS) resnet $(foreach precision,bf16 f32,openvino:$(precision) lazy:$(precision) frozen:$(precision))
	$(RIVALS) train eager:autocast lazy:autocast

.venv/libraries: .venv/built
	$(BIN)/pip install --quiet diffusers stable-baselines3 torch_geometric torchmetrics
	touch $@

cliffs: .venv/libraries
	$(BIN)/python bench/cliffs.py
	$(BIN)/python bench/race.py --module user_workloads
	$(BIN)/python bench/op_cliffs.py $(ARGS)

bench: rivals
	$(BIN)/python bench/race.py -c eager,inductor,lazy,captured,compiled,frozen,one_thread \
	    --json build/race.json $(ARGS)
	$(BIN)/python bench/report.py build/race.json
	$(BIN)/python bench/scaling.py
	$(BIN)/python bench/detector.py
	$(BIN)/python bench/overheads.py
	$(BIN)/python bench/guards.py
	$(BIN)/python bench/serving.py
	$(BIN)/python bench/ddp.py

lint: build build/tests/build.ninja
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python tools/tidy.py --jobs $(JOBS) build/extension build/tests

format: build
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build .venv/built
