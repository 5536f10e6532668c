PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

SOURCES := $(shell find csrc -type f)

.PHONY: build demo test lint format bench clean

build: build/.built

demo: build
	$(BIN)/python -m examples.demo $(ARGS)

test: build
	$(BIN)/python -m pytest $(ARGS)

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

clean:
	rm -rf build dist *.egg-info torch_ext/*.so torch_ext/_build_info.json

.venv/.ready: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement $<
	touch $@

# ninja decides which objects are stale. The stamp dates from the start, so an edit made during a
# build counts as new. The egg-info lets torch.compile find the backend from this folder.
build/.built: .venv/.ready setup.py pyproject.toml $(SOURCES)
	mkdir -p build && touch $@.started
	$(BIN)/python setup.py egg_info build_ext --inplace
	mv $@.started $@
