export PATH := $(CURDIR)/.venv/bin:$(PATH)
PY := .venv/bin/python
# In the order of their names. By default the files with the fewest tests go last, and those are the slowest.
TWO_FILES_AT_A_TIME := -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-gpu test-vllm test-services soak bench lint setup setup-gpu setup-vllm setup-services

demo: setup
	$(PY) -m trainer.main

test: setup
	$(PY) -m pytest $(TWO_FILES_AT_A_TIME)

test-slow: setup
	$(PY) -m pytest -n 2 --dist loadgroup -m slow

test-gpu: setup setup-gpu
	$(PY) -m tests.support.simulated_gpu -m pytest $(TWO_FILES_AT_A_TIME) -rs -m gpu tests/gpu

test-vllm: setup setup-vllm
	$(PY) -m pytest $(TWO_FILES_AT_A_TIME) -m 'vllm and not soak'

test-services: setup setup-services
	$(PY) -m pytest $(TWO_FILES_AT_A_TIME) -m services

soak: setup setup-vllm
	$(PY) -m pytest -m soak -s

BENCH ?= transport worker_load isolation stragglers train_step generation versus_trl whole_step noise freshness weight_sync queued_checks redis_load episodes long_agent
bench: setup setup-vllm
	set -e; for name in $(BENCH); do $(PY) -m benchmarks.$$name; done

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	.venv/bin/lint-imports --no-cache

setup:
	@sh scripts/setup.sh

setup-gpu:
	@sh scripts/setup-gpu.sh

setup-vllm:
	@sh scripts/setup-vllm.sh

setup-services: setup
	@sh scripts/setup-services.sh
