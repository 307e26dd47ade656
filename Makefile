PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs gpu peers bench quality

demo: $(VENV)/installed
	$(BIN)/partita demo

# Each worker has torch's threads, which would otherwise spin on the others' cores.
test: $(VENV)/installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pass TREEBANK=path/to/train.conllu to time real sentences and a training step as well.
bench: peers
	$(BIN)/python benchmarks/structured.py $(if $(TREEBANK),--treebank "$(TREEBANK)")

# Each benchmark that takes no data: bench-circuits, bench-grids, bench-spanning, bench-constraints.
bench-%: peers
	$(BIN)/python benchmarks/$*.py

# The sweep times a wheel, installed outside the checkout. FAMILIES="trees logic" reruns just those tables.
bench-sweep: peers
	site=$$(mktemp -d) && trap 'rm -rf "$$site"' EXIT && \
	$(BIN)/pip install --quiet --no-deps --target "$$site" . && \
	PYTHONPATH="$$site" $(BIN)/python benchmarks/sweep.py $(FAMILIES)

# Pass SUPAR=path/to/checkout to time its semi-Markov model, which no release has.
bench-grammars: peers
	$(BIN)/python benchmarks/grammars.py $(if $(SUPAR),--supar "$(SUPAR)")

bench-logic: peers
	$(BIN)/python benchmarks/logic.py "$(MODELS)"

bench-graphical: peers
	$(BIN)/python benchmarks/graphical.py "$(MODELS)"

bench-tables: $(VENV)/installed
	$(BIN)/python benchmarks/tables.py "$(TABLES)"

# DATA is a folder with density/ and mnist/: see docs/quality.md. ONLY=mnist/unitary fits one model.
quality: $(VENV)/installed
	$(BIN)/python benchmarks/quality.py "$(DATA)" --only "$(ONLY)"

# With a GPU, and a PYTHON that has CUDA's torch and the extra `dev`. docs/speed-gpu.md says what DATA holds.
gpu:
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target .venv-peers \
		--requirement benchmarks/requirements.txt --requirement benchmarks/requirements-gpu.txt
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --device cuda tests
	$(PYTHON) benchmarks/gpu.py "$(DATA)"

docs: $(VENV)/installed
	$(BIN)/mkdocs build --strict --quiet

peers: .venv-peers/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-peers/installed: benchmarks/requirements.txt $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv-peers --requirement $<
	touch $@
