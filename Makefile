export PATH := $(CURDIR)/.venv/bin:$(PATH)
PY := .venv/bin/python

.PHONY: demo test test-vllm soak bench lint setup setup-vllm

demo: setup
	$(PY) -m trainer.main

test: setup
	$(PY) -m pytest

test-vllm: setup setup-vllm
	$(PY) -m pytest -m vllm

soak: setup
	$(PY) -m pytest -m soak -s

BENCH ?= transport worker_load stragglers train_step generation versus_trl noise freshness
bench: setup setup-vllm
	set -e; for name in $(BENCH); do $(PY) -m benchmarks.$$name; done

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

setup:
	@sh scripts/setup.sh

setup-vllm:
	@sh scripts/setup-vllm.sh
