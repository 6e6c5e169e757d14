PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DO_NOT_TRACK ?= true
unexport PYTHONDONTWRITEBYTECODE  # or each of the many processes would compile the library

UV := $(or $(shell command -v uv),.venv/bin/uv)
EXTRAS := torch,trees,text,dask,onnx,postgres
LOWEST := .venv/lowest
# Two workers fill two cores, and any further threads would only spin against each other.
PYTEST := OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: repro check test test-release lint docs test-lowest constraints

repro: .venv/for-repro  ## Run the pipeline on the example
	@echo "Running the stages, which takes about a minute. Their log is .calibrant/repro.log."
	@mkdir -p .calibrant
	@.venv/bin/dvc repro > .calibrant/repro.log
	@.venv/bin/calibrant status

check: lint  ## Lint, and run the library's quick tests
	$(PYTEST) -m 'not slow and not release' --ignore tests/pipeline --ignore tests/releases

test: lint docs  ## Lint, build the manual, and run all but the release tests
	$(PYTEST) -m 'not release'

test-release: .venv/for-test  ## Run the long simulations and end-to-end runs
	$(PYTEST) -m release

lint: .venv/for-test  ## Check style, types and layers
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	PYTHONPATH=. .venv/bin/lint-imports --no-cache

docs: .venv/for-test  ## Build the manual in dist/manual. A broken link or anchor is an error
	NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build --strict

test-lowest: | .venv/bin/python  ## Run all but the pipeline's tests at pyproject.toml's lower bounds
	$(UV) venv --quiet --clear --python $(PYTHON) $(LOWEST)
	$(UV) pip install --quiet --python $(LOWEST) --resolution lowest-direct -e '.[$(EXTRAS)]' --group dev
	PATH="$(CURDIR)/$(LOWEST)/bin:$$PATH" $(PYTEST) --ignore tests/pipeline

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
