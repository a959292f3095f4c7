PYTHON ?= python3
BIN := .venv/bin
SPARSE := .venv-sparse

.PHONY: demo test lint test-sparse

demo: .venv/.ready
	$(BIN)/python -m pyg_node2grids

test: .venv/.ready
	$(BIN)/python -m pytest

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests again, with the real torch_sparse and an older torch. Needs micromamba.
test-sparse: $(SPARSE)/.ready
	$(SPARSE)/bin/python -m pytest --require-torch-sparse

.venv/.ready: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

$(SPARSE)/.ready: setup.cfg constraints.txt
	rm -rf $(SPARSE)
	micromamba create --quiet --yes --prefix $(abspath $(SPARSE)) --channel conda-forge \
		python=3.11 'pytorch=2.8.*=cpu*' pytorch_sparse pip
	$(SPARSE)/bin/pip install --quiet $$(grep -E '^(torch-geometric|numba|pytest)==' constraints.txt) -e .
	touch $@
