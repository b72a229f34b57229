# make demo   the example shop, its provider and a worker
# make test   the suite on SQLite, then on a throwaway PostgreSQL cluster
# make lint   style, types, imports and missing migrations
# make screenshots  the README's pictures, from the example shop
# make bench  every measure, beside other queues; flags go in BENCH, as in BENCH=--help
# make chaos  mixed jobs under faults, then a check of every promise; flags go in CHAOS
#
# For example: make test PYTHON=python3.11 VENV=.venv-5.2 DJANGO=5.2 TESTS="-k replay"

PYTHON ?= python3
VENV ?= .venv
# A release series. Left empty, it is the newest that this Python can run.
DJANGO ?=
TESTS ?=
# More of pytest's flags, for the run on SQLite alone.
SQLITE_TESTS ?=
# Where `make bench` installs the queues.
ENVIRONMENTS ?= .venv-bench

BIN = $(VENV)/bin
# Most tests wait on processes, so more of them than cores can run at once.
PYTEST = $(BIN)/python -m pytest -q -n 4 --dist worksteal $(TESTS)
INSTALLED = $(VENV)/.installed-django$(DJANGO)

.PHONY: demo test test-sqlite test-postgres lint screenshots bench chaos
.NOTPARALLEL:

demo: $(INSTALLED)/demo
	@exec $(BIN)/python example_project/demo.py

test: test-sqlite test-postgres

test-sqlite: $(INSTALLED)/test
	TEST_DATABASE=sqlite $(PYTEST) $(SQLITE_TESTS)

test-postgres: $(INSTALLED)/test
	@if $(BIN)/python -c 'from tests.support.postgres import *; exit(not find_programs())'; then \
		echo TEST_DATABASE=postgres $(PYTEST); \
		TEST_DATABASE=postgres $(PYTEST); \
	else \
		echo '************************************************************************'; \
		echo '* THE TESTS DID NOT RUN ON POSTGRESQL: initdb and pg_ctl are missing.'; \
		echo '* Install them with "apt install postgresql" or "brew install postgresql".'; \
		echo '************************************************************************'; \
		test -z "$$CI"; \
	fi

lint: $(INSTALLED)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python example_project/manage.py makemigrations --check --dry-run --settings config.settings

screenshots: $(INSTALLED)/test
	$(BIN)/python docs/screenshots.py

chaos: $(INSTALLED)/test
	@exec $(BIN)/python -m tests.chaos $(CHAOS)

# The harness has an environment of its own, and makes one beside it for each queue.
HARNESS = $(ENVIRONMENTS)/harness/bin
bench:
	@test -x $(HARNESS)/pip || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' || \
		{ echo 'The peers need Python 3.12 or later. Name one with PYTHON=python3.13.'; exit 1; }
	test -x $(HARNESS)/pip || $(PYTHON) -m venv $(ENVIRONMENTS)/harness
	$(HARNESS)/python -m pip install --quiet --disable-pip-version-check \
		-e '.[postgres,prometheus]' -c benchmarks/versions.txt
	$(HARNESS)/python -m benchmarks $(BENCH) --environments $(ENVIRONMENTS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'Python 3.11 or later is needed. Name one with PYTHON=python3.13.'; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(INSTALLED)/demo: EXTRAS = [prometheus]
$(INSTALLED)/test: EXTRAS = [test]
$(INSTALLED)/lint: EXTRAS = [test,lint]

# One stamp for each set of packages, in a folder that a change of DJANGO removes.
$(INSTALLED)/%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check \
		-e '.$(EXTRAS)' $(if $(DJANGO),'Django~=$(DJANGO).0')
	@test -d $(@D) || { rm -rf $(VENV)/.installed-*; mkdir $(@D); }
	@touch $@
