# Every target sets up what it needs in .venv.
PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CXX_FILES = $(shell find src tests/cpp -name '*.cpp' -o -name '*.h')
BUILD_INPUTS = $(shell find src cmake -type f) $(shell find python -type d ! -name __pycache__) \
               CMakeLists.txt

.PHONY: build demo test test-cpp test-python sweep bench lint format clean

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb')) \
	    ['build-system']['requires'], sep='\n')" > .venv/build-requirements.txt
	$(BIN)/pip install --quiet -r .venv/build-requirements.txt cmake ninja
	touch $@

.venv/built: .venv/ready $(BUILD_INPUTS)
	@echo "Building Tarry. The first build takes a few minutes."
	$(BIN)/pip install --quiet --no-build-isolation --config-settings build-dir=build/extension \
	    --editable ".[dev,examples]"
	touch $@

build: .venv/built

demo: build
	$(BIN)/python examples/train_bert.py $(ARGS)

test: test-cpp test-python

build/tests/build.ninja: .venv/ready
	cmake -S . -B build/tests -G Ninja -DTARRY_EXTENSION=OFF -DTARRY_TESTS=ON \
	    -DCMAKE_CXX_FLAGS="-O1 -D_GLIBCXX_ASSERTIONS"

test-cpp: build/tests/build.ninja
	cmake --build build/tests
	build/tests/tests/cpp/tarry_tests --gtest_brief=1

test-python: build
	$(BIN)/pytest -q $(ARGS)

# The long forms of the seeded tests, and the installation tests.
sweep: build
	$(BIN)/pytest -q --sweep $(ARGS)

bench: build
	$(BIN)/python bench/race.py $(ARGS)
	$(BIN)/python bench/detector.py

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
