PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# What `make build` compiles: `native` for this machine alone, or `all`.
BUILD := $(or $(TORCH_EXT_BUILD),native)

SOURCES := $(shell find csrc -type f)

# Small cases of every kernel, in aligned and unaligned layouts.
KERNEL_TESTS := tests/test_values.py::test_values tests/test_values.py::test_all_images_in_one_layout \
  tests/test_chain.py::test_values tests/test_chain.py::test_inference \
  tests/test_pointwise.py::test_values tests/test_pointwise.py::test_inference \
  tests/test_convnext.py::test_values tests/test_causal.py tests/test_batch_norm_splits.py \
  tests/test_group_norm.py::test_a_cpu_with_joined_passes \
  tests/test_small_kernels.py::test_values tests/test_graph_nodes.py $(addprefix tests/test_adamw.py::test_,pytorchs_formula state_dtype \
  clipping_over_groups_and_dtypes parameters_and_gradients_in_any_layout \
  many_tensors_with_empty_ones_at_every_launch_boundary noise_follows_from_the_seed_and_the_parameter_alone)
CUDA_TOOLS := memcheck racecheck initcheck synccheck

# Builds the package into build/$(1) with the variables $(2), and goes there, beside the tests.
in_variant = $(2) python setup.py -q build --build-base build/$(1)-objects --build-lib build/$(1) && \
  ln -sfr tests examples docs pyproject.toml build/$(1) && cd build/$(1)

.PHONY: build demo test test-sm80 test-install sanitize-cpu sanitize-cuda lint format bench clean

build: build/.built-$(BUILD)

demo: build
	$(BIN)/python -m examples.demo $(ARGS)

test: build
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-sm80: .venv/.ready
	$(call in_variant,sm80,TORCH_CUDA_ARCH_LIST=8.0+PTX) && \
	  _TORCH_EXT_SHARED_BYTES=101376 python -m pytest -m cuda $(KERNEL_TESTS) $(ARGS)

test-install: build
	tests/installs.sh $(ARGS)

sanitize-cpu: .venv/.ready
	$(call in_variant,asan,TORCH_EXT_SANITIZE=1) && \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 python -m pytest -m "not cuda" \
	  --capture=sys $(KERNEL_TESTS) tests/test_robustness.py -k "not 10000" $(ARGS)

sanitize-cuda: $(CUDA_TOOLS:%=sanitize-cuda-%)

# initcheck must see PyTorch's kernels too, to know what they wrote.
sanitize-cuda-%: build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $* --error-exitcode 1 \
	  --target-processes all $(if $(filter initcheck,$*),,--kernel-name kns=torch_ext) \
	  python -m pytest -m cuda --no-poison $(KERNEL_TESTS) $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)

format: .venv/.ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(SOURCES)

bench: build
	for script in benchmarks/bench_*.py; do \
	  $(BIN)/python -m benchmarks.$$(basename $$script .py) --output benchmarks/results $(ARGS) || exit; \
	done
	$(BIN)/python -m benchmarks.chart

clean:
	rm -rf build dist *.egg-info torch_ext/*.so torch_ext/_build_info.json

.venv/.ready: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement $<
	touch $@

# ninja decides which objects are stale. The stamp dates from the start, so an edit made during a
# build counts as new. The egg-info lets torch.compile find the backend from this folder.
build/.built-$(BUILD): .venv/.ready setup.py pyproject.toml $(SOURCES)
	mkdir -p build && rm -f build/.built-* && touch $@.started
	TORCH_EXT_BUILD=$(BUILD) $(BIN)/python setup.py egg_info build_ext --inplace
	mv $@.started $@
