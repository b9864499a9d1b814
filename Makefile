PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-extended test-gpu test-defaults test-lowest lint docs bench bench-gpu

demo: .venv/.core
	$(BIN)/canter train ppo CartPole-v1

test: .venv/.dev
	$(PYTEST)

test-extended: .venv/.dev
	$(PYTEST) -m extended $(TESTS)
	XLA_FLAGS= $(PYTEST) -m optimized

# The GPU targets install nothing. They use PYTHON if it is given, or if there is no .venv.
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) $(PYTHON)),$(PYTHON))
test-gpu:
	$(GPU_PYTHON) -m pytest -m gpu --verbose --continue-on-collection-errors $(TESTS)

test-defaults: .venv/.dev
	XLA_FLAGS= $(BIN)/pytest -m convergence

# Every dependency at its lower bound. PyTorch's is a CUDA build of several GB, unless TORCH names another wheel.
LOWEST := .venv-lowest/bin
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	$(LOWEST)/python -m pip install --quiet uv
	$(LOWEST)/uv pip install --python $(LOWEST)/python --resolution lowest-direct --editable .
	$(LOWEST)/canter train ppo CartPole-v1 --out .venv-lowest/demo
	$(LOWEST)/uv pip install --python $(LOWEST)/python --resolution lowest-direct $(TORCH) \
		--editable ".[atari,dm-control,envpool,gymnax,jumanji,llm,mlflow,mujoco,multi-agent,offline,onnx,playground,ray,torch,tune,video]"
	$(LOWEST)/uv pip install --python $(LOWEST)/python hatchling hypothesis pytest pytest-xdist stable-baselines3 tensorboard
	@# Gymnasium has Taxi-v4, which action-masks.md uses too, from 1.3, and shares float16 between processes from 1.4.
	$(LOWEST)/pytest --numprocesses 2 --dist worksteal -k "not taxi and not action-masks.md and not (arrives_intact and async)" $(TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/python -m docs.generate
	$(BIN)/mkdocs build
	@echo "The site is in build/site. To read it: $(BIN)/mkdocs serve"

bench: .venv/.dev .venv-peers/.peers
	$(BIN)/python -m benchmarks $(ROWS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ROWS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Canter needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Canter into .venv; the first time takes about a minute."
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	@# gymnax works on a newer Gymnasium than it allows.
	$(INSTALL) --no-deps gymnax
	@touch $@ .venv/.core

.venv/.docs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[docs]"
	@touch $@ .venv/.core

.venv-peers/.peers: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers/
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	@# d3rlpy pins an older Gymnasium than the others need, and works on theirs.
	.venv-peers/bin/python -m pip install --quiet --no-deps d3rlpy==2.8.1
	@# In a folder of their own, so that Canter's side of a benchmark can use them too.
	.venv-peers/bin/python -m pip install --quiet --upgrade --no-deps --target .venv-peers/envs \
		box2d==2.3.10 gymnasium-robotics==1.4.2 rl_zoo3==2.9.2
	@touch $@
