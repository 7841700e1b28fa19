PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-toolchains test-slow benchmark

demo: .venv/.product
	$(BIN)/calibwb demo --overwrite

test: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rsf --numprocesses 2 --dist loadgroup

test-toolchains: .venv/.development
	for target in rknn qnn litert; do $(BIN)/calibwb toolchain install $$target || exit; done
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rsf -m toolchain --numprocesses 2 --dist loadfile

test-slow: .venv/.development
	$(BIN)/pytest -q -m slow

benchmark: .venv/.development
	$(BIN)/python benchmarks/run.py

.venv/.product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

# The two forecasting packages pin an older torch, and work with this one.
.venv/.development: .venv/.product
	$(PIP) --editable ".[hub,cluster]" --group dev --group forecasters
	$(PIP) --no-deps granite-tsfm==0.3.12 chronos-forecasting==3.0.0
	touch $@
