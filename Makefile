export PATH := $(CURDIR)/.venv/bin:$(PATH)
PY := .venv/bin/python

.PHONY: demo test test-vllm soak lint setup setup-vllm

demo: setup
	$(PY) -m trainer.main

test: setup
	$(PY) -m pytest

test-vllm: setup setup-vllm
	$(PY) -m pytest -m vllm

soak: setup
	$(PY) -m pytest -m soak -s

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

setup:
	@sh scripts/setup.sh

setup-vllm:
	@sh scripts/setup-vllm.sh
