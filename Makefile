PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint peers bench bench-logic

demo: $(VENV)/installed
	$(BIN)/partita demo

test: $(VENV)/installed
	$(BIN)/pytest -q -n auto --maxprocesses 8

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pass TREEBANK=path/to/train.conllu to time real sentences and a training step as well.
bench: peers
	$(BIN)/python benchmarks/structured.py $(if $(TREEBANK),--treebank "$(TREEBANK)")

bench-logic: peers
	$(BIN)/python benchmarks/logic.py "$(MODELS)"

peers: .venv-peers/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-peers/installed: benchmarks/requirements.txt $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv-peers --requirement $<
	touch $@
