PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DO_NOT_TRACK ?= true
unexport PYTHONDONTWRITEBYTECODE  # or each of the many processes would compile the library

UV := $(or $(shell command -v uv),.venv/bin/uv)
EXTRAS := torch,trees,text,dask,onnx
LOWEST := .venv/lowest

.PHONY: repro test test-lowest constraints

repro: .venv/for-repro  ## Run the pipeline on the example
	.venv/bin/dvc repro
	@echo
	@.venv/bin/calibrant status

test: .venv/for-test  ## Lint, check types and layers, and run the tests
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	PYTHONPATH=. .venv/bin/lint-imports --no-cache
	.venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-lowest: | .venv/bin/python  ## Run all but the pipeline's tests at pyproject.toml's lower bounds
	$(UV) venv --quiet --clear --python $(PYTHON) $(LOWEST)
	$(UV) pip install --quiet --python $(LOWEST) --resolution lowest-direct -e '.[$(EXTRAS)]' --group dev
	PATH="$(CURDIR)/$(LOWEST)/bin:$$PATH" pytest --numprocesses 2 --dist loadfile --ignore tests/pipeline

constraints: | .venv/bin/python  ## Pin whatever pyproject.toml has gained
	$(UV) pip compile pyproject.toml --quiet --universal --python-version 3.11 --all-extras \
		--group dev --no-header --no-annotate --output-file constraints.txt

INSTALL = $(UV) pip install --quiet --compile-bytecode --python .venv/bin/python -c constraints.txt

.venv/for-repro: pyproject.toml constraints.txt | .venv/bin/python
	@echo "Installing the pinned dependencies. The first time takes a few minutes."
	$(INSTALL) -e '.[torch]'
	@touch $@

.venv/for-test: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) -e '.[$(EXTRAS)]' --group dev
	@touch $@ .venv/for-repro

.venv/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Try: make PYTHON=python3.11")'
ifeq ($(UV),.venv/bin/uv)
	$(PYTHON) -m venv .venv && .venv/bin/python -m pip install --quiet uv || (rm -rf .venv; exit 1)
else
	$(UV) venv --quiet --python $(PYTHON) .venv
endif
