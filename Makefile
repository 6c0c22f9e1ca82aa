export PATH := $(CURDIR)/.venv/bin:$(PATH)
PY := .venv/bin/python
# Three processes keep two cores busy, because tests often wait. tests/conftest.py groups and orders the tests.
JOBS ?= 3
IN_PARALLEL = -n $(JOBS) --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-slow test-gpu test-vllm test-services test-long soak bench lint setup setup-gpu setup-vllm setup-services setup-programs

demo: setup
	$(PY) -m trainer.main

test: setup
	$(PY) -m pytest $(IN_PARALLEL)

test-slow: setup
	$(PY) -m pytest $(IN_PARALLEL) -m slow

# On a real GPU the processes share its memory.
test-gpu: JOBS = 2
test-gpu: setup setup-gpu
	$(PY) -m tests.support.simulated_gpu -m pytest $(IN_PARALLEL) -rs -m gpu tests/gpu

test-vllm: setup setup-vllm
	$(PY) -m pytest $(IN_PARALLEL) -m 'vllm and not soak'

test-services: setup setup-services
	$(PY) -m pytest $(IN_PARALLEL) -m services

# test-slow, test-services and test-vllm as one run, so that no core idles while each of them ends.
test-long: setup setup-services setup-vllm
	$(PY) -m pytest $(IN_PARALLEL) --durations 20 -m '(slow or services or vllm) and not soak'

soak: setup setup-vllm setup-services
	@sh scripts/setup-cluster.sh
	$(PY) -m pytest -m soak -s

BENCH ?= transport worker_load isolation stragglers pacing train_step generation versus_trl whole_step noise freshness weight_sync queued_checks redis_load episodes long_agent servers images supervised context_parallel
bench: setup setup-vllm setup-services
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

setup-vllm: setup
	@sh scripts/setup-vllm.sh

setup-services: setup setup-programs
	@sh scripts/setup-services.sh

setup-programs:
	@sh scripts/setup-programs.sh
