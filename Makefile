PYTHON ?= python3
BIN := .venv/bin
SPARSE := .venv-sparse
# Each version of Python gets its own, so that none is ever mixed with another.
DEMO := .venv-demo-$(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')

.PHONY: demo test lint docs guides test-resolve test-sparse test-wheel

demo: $(DEMO)/.ready
	$(DEMO)/bin/python -m pyg_node2grids

test: .venv/.ready
	$(BIN)/python -m pytest $(TEST_ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The site, in build/docs. A warning, such as that of a broken link, is an error.
docs: .venv/.ready
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/docs
	cp build/docs/README.html build/docs/index.html

# Writes the output and the pictures of the snippets into the manual. Needs NODE2GRIDS_DATA.
guides: .venv/.ready
	$(BIN)/python docs/run_guides.py docs/*.md

# The tests again, with the real torch_sparse and the oldest releases that setup.cfg allows,
# but no real graphs. Needs micromamba.
test-sparse: $(SPARSE)/.ready
	NODE2GRIDS_DATA= $(SPARSE)/bin/python -m pytest --require-torch-sparse

test-resolve: .venv/.ready
	UV=$(BIN)/uv .ci/resolve

test-wheel:
	PYTHON=$(PYTHON) .ci/wheel

$(DEMO)/.ready: setup.cfg constraints.txt
	$(PYTHON) -m venv --clear $(DEMO)
	$(DEMO)/bin/pip install -c constraints.txt -e .
	touch $@

.venv/.ready: setup.cfg constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

$(SPARSE)/.ready: setup.cfg constraints.txt Makefile
	rm -rf $(SPARSE)
	micromamba create --quiet --yes --prefix $(abspath $(SPARSE)) --channel conda-forge \
		python=3.11 'pytorch=2.8.*=cpu*' pytorch_sparse pip
	$(SPARSE)/bin/pip install --quiet $$(grep -E '^(torch-geometric|numba|polars|pytest)==' constraints.txt) \
		'triton==3.4.*' 'pandas==2.2.*' 'scikit-learn==1.6.*' \
		'psycopg[binary]' 'sqlalchemy==2.0.*' 'duckdb==1.2.*' 'pyarrow==23.*' -e .
	touch $@
