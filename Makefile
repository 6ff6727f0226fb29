PYTHON ?= python3
BIN := .venv/bin

.PHONY: bench-illusion bench-linear bench-examine bench-walkers bench-patching bench-heads bench-generation bench-subspace
.PHONY: setup docs demo demo-agent demo-examine test test-all conformance check-gpu train-gpu lint bench bench-capture bench-ridge bench-steering bench-verdicts bench-untrained
.PHONY: bench-dreamer bench-dreamer-update bench-dreamer-memory bench-dreamer-agent bench-dark-room bench-studies bench-growth
.PHONY: bench-zoo bench-published bench-outside bench-agent-wide bench-sweep bench-hops bench-checkout

# Compiling only what is imported saves minutes of installing, as long as Python may keep the result.
unexport PYTHONDONTWRITEBYTECODE

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[cluster,crafter,dev,docs,gymnasium,peft,vision]'
	touch $@

# The peers pin their own transformers, so they get an environment of their own.
.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@

demo: setup
	$(BIN)/worldprobe spatial --model HuggingFaceTB/SmolLM2-360M-Instruct --out runs/demo

demo-agent: setup
	$(BIN)/worldprobe dreamer probe --experiments paper,history,moves,blocked,steer,erase,swap,splice,match,drive --out runs/demo-agent

demo-examine: setup
	$(BIN)/python examples/walker.py

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadgroup

test-all: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadgroup -m ""

conformance: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 -m "" tests/conformance

check-gpu: setup
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.check_gpu
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests/language/test_cuda.py tests/dreamer/test_update.py

HOURS ?= 8
train-gpu: check-gpu
	$(BIN)/python -m benchmarks.larger_agent --hours $(HOURS)

docs: setup
	$(BIN)/mkdocs build

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One at a time, also under `make -j`: they would slow each other down.
.NOTPARALLEL:
bench: bench-capture bench-ridge bench-steering bench-verdicts bench-untrained
bench: bench-studies bench-growth
bench: bench-examine bench-walkers bench-zoo bench-patching bench-heads bench-generation bench-subspace
bench: bench-linear bench-hops bench-dreamer bench-agent-wide bench-sweep

bench-capture bench-patching bench-heads bench-subspace: bench-%: setup .venv-peers/installed
	$(BIN)/python -m benchmarks.$* .venv-peers/bin/python

bench-published: setup
	$(BIN)/python -m benchmarks.published $(NETWORKS)

# These libraries are no dependencies of worldprobe, so they are installed beside its environment.
.venv-outside/installed: benchmarks/outside.txt | setup
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv-outside --requirement benchmarks/outside.txt
	touch $@

bench-outside: .venv-outside/installed
	PYTHONPATH=.venv-outside $(BIN)/python -m benchmarks.outside
	PYTHONPATH=.venv-outside $(BIN)/python -m benchmarks.recurrent_ppo

bench-checkout: setup
	$(BIN)/python -m benchmarks.checkout $(OTHER)

bench-studies bench-growth bench-examine bench-walkers bench-zoo bench-generation: bench-%: setup
	$(BIN)/python -m benchmarks.$*

bench-illusion bench-linear bench-ridge bench-steering bench-verdicts bench-untrained bench-sweep bench-hops: bench-%: setup
	$(BIN)/python -m benchmarks.$*

bench-dreamer: bench-dreamer-update bench-dreamer-memory bench-dreamer-agent bench-dark-room

.venv-sheeprl/installed: benchmarks/dreamer_peers.txt
	$(PYTHON) -m venv .venv-sheeprl
	.venv-sheeprl/bin/pip install --quiet --requirement benchmarks/dreamer_peers.txt
	touch $@

bench-dreamer-update: setup .venv-sheeprl/installed
	$(BIN)/python -m benchmarks.dreamer_update .venv-sheeprl/bin/python

bench-dreamer-memory: setup
	$(BIN)/python -m benchmarks.dreamer_memory

bench-dark-room: setup
	$(BIN)/python -m benchmarks.dark_room

bench-dreamer-agent: setup
	$(BIN)/worldprobe dreamer evaluate

bench-agent-wide: setup
	$(BIN)/python -m benchmarks.agent_wide
