# Each target makes the environment that it needs. On a GPU machine, see docs/reference/install.md.
PYTHON ?= python3
VENV ?= .venv
PEER ?= .venv-peer
# For `make benchmark`: a folder that holds e2e and, for the long rows, scitldr.
DATA ?= llm/data
BIN := $(VENV)/bin

.PHONY: finetune test lint gate benchmark peer

finetune: $(VENV)/.ready
	$(BIN)/python llm/run_finetune.py llm/config/quickstart.json $(ARGS)

test: $(VENV)/.ready-for-tests
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.ready-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/mypy .github/actions/performance-gate

gate: $(VENV)/.ready
	$(BIN)/paddle-trainers bench count --baseline .ci/counted-work.json $(ARGS)

benchmark: $(VENV)/.ready peer
	$(BIN)/python benchmarks/speed.py --data $(DATA) --peer-python $(PEER)/bin/python $(ARGS)
	$(BIN)/python benchmarks/scaling.py

peer: $(PEER)/.ready

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 10) <= sys.version_info[:2] <= (3, 12) else "Python 3.10 to 3.12 is needed. Name one: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.ready: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[cpu]'
	touch $@

$(VENV)/.ready-for-tests: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[cpu,test]'
	touch $@ $(VENV)/.ready

$(PEER)/.ready: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install --requirement $<
	touch $@
