# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Each notebook runs in its own directory, so the path must be absolute.
ifdef BRAINTL_DATA
override BRAINTL_DATA := $(abspath $(BRAINTL_DATA))
export BRAINTL_DATA
endif
# The tests run two at a time on small matrices, where BLAS threads only cause contention.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# pyproject.toml has the same filters for pytest.
DEPRECATION_ERRORS := error::DeprecationWarning,error::PendingDeprecationWarning,error::FutureWarning

# Quarto from the PATH, or else from conda-forge.
QUARTO := $(if $(shell command -v quarto),,micromamba run --prefix $(CURDIR)/.quarto-env)

.PHONY: demo test test-install lint export check-export docs bench book

demo: .venv/installed
	braintl demo --out demo-results --overwrite

test: check-export lint
	@test -n "$(BRAINTL_DATA)" || echo "BRAINTL_DATA is not set: checks on real data are skipped."
	$(ONE_THREAD) PYTHONWARNINGS=$(DEPRECATION_ERRORS) nbdev-test --n-workers 2
	$(ONE_THREAD) pytest -n 2 --dist worksteal

# Installs the last commit into new environments, and runs the docs' `make` and `pip` commands in a clone of it.
test-install: .venv/installed-dev
	BRAINTL_TEST_INSTALL=1 pytest tests/docs/test_install.py

lint: .venv/installed-dev
	ruff check .
	mypy
	lint-imports

# nbdev-export does not delete the modules of renamed notebooks, so remove the package first.
export: .venv/installed-dev
	rm -rf braintl
	nbdev-export

check-export: .venv/installed-dev
	@scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && cp -R nbs pyproject.toml "$$scratch" \
	&& (cd "$$scratch" && nbdev-export) && diff -ru -x __pycache__ braintl "$$scratch/braintl" \
	|| { echo "braintl/ differs from the notebooks. Edit nbs/, then run: make export"; exit 1; }

# The outputs of these pages are generated from the package.
GENERATED_PAGES := nbs/guides/07_command_line.ipynb nbs/guides/08_api_reference.ipynb
docs: .venv/installed-dev $(if $(QUARTO),.quarto-env)
	$(MAKE) book BOOK="$(GENERATED_PAGES)"
	rm -rf _proc
	@# Concurrent Quarto processes fail on a cold cache with "database is locked".
	$(QUARTO) nbdev-docs --n-workers 1
	@# Quarto adds jQuery and RequireJS from a CDN to each page with a pandas table. None needs them.
	find _docs -name '*.html' -print0 | xargs -0 \
	perl -pi -e 's{<script src="https://cdn\.[^>]*></script>|<script[^>]*>define\(.jquery.*?</script>}{}g'
	$(QUARTO) nbdev-readme
	@# README.md is read in the repository: point its links at the notebooks, and drop those into the site.
	perl -pi -e 's{\[(`[^`]+`)\]\([^):]*\.html\b[^)]*\)}{$$1}g; s{\]\((?!\w+:|#)}{](nbs/}g' README.md

.quarto-env:
	@command -v micromamba >/dev/null || { echo "Install Quarto (https://quarto.org) or micromamba."; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge quarto=1.9.38

# Runs notebooks, slow cells too, and saves their outputs. BOOK=nbs/book/05_gcca/02_gcca.ipynb selects a subset.
NOTEBOOKS := $(sort $(shell find nbs -name '*.ipynb' -not -path '*/.*'))
BOOK ?= $(NOTEBOOKS)
book: .venv/installed-dev
	$(ONE_THREAD) jupyter execute --inplace --timeout=-1 $(BOOK)
	nbdev-clean

# Runs the benchmarks, then the notebooks that show their results or time themselves. BENCH and BOOK select a subset.
BENCH ?= benchmarks/[a-z]*.py
bench: BOOK = $(shell grep -l benchmarks/results $(NOTEBOOKS)) nbs/book/11_experiments/03_default_method.ipynb
bench: .venv/installed-dev
	@test -n "$(BRAINTL_DATA)" || { echo "Set BRAINTL_DATA to the directory of real data."; exit 1; }
	pip install --quiet --editable ".[bench]"
	set -e; for script in $(BENCH); do python $$script; done
	$(MAKE) book BOOK="$(BOOK)"

.venv/installed: pyproject.toml settings.ini setup.py
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	.venv/bin/pip install --quiet --editable ".[dev,cluster,deep]"
	@# Its solvers, cvxopt and osqp, have no wheels for Python 3.15. The tests supply SciPy's.
	.venv/bin/pip install --quiet --no-deps kalelinear==0.1.0b1
	touch $@
