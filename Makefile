PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench bench-capture bench-ridge bench-steering bench-verdicts

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[crafter,dev]'
	touch $@

# The peers pin their own transformers, so they get an environment of their own.
.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@

demo: setup
	$(BIN)/worldprobe spatial --model HuggingFaceTB/SmolLM2-360M-Instruct --out runs/demo

test: setup
	$(BIN)/pytest -q

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One at a time, also under `make -j`: they would slow each other down.
.NOTPARALLEL:
bench: bench-capture bench-ridge bench-steering bench-verdicts

bench-capture: setup .venv-peers/installed
	$(BIN)/python -m benchmarks.capture .venv-peers/bin/python

bench-ridge bench-steering bench-verdicts: bench-%: setup
	$(BIN)/python -m benchmarks.$*
