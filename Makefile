# Every target builds .venv first, from the pinned versions in constraints.txt.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup iql test lint

setup: .venv/product

iql: .venv/product
	$(BIN)/python cli.py fit --config iql.yaml $(ARGS)

test: .venv/dev
	$(BIN)/pytest -n 2 $(ARGS)

# mypy and import-linter need the checkout to be called litpolicy, so they see it through a link.
lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/litpolicy" && cd "$$link" && \
	$(BIN)/mypy --config-file litpolicy/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" -p litpolicy \
		--exclude '^litpolicy/(benchmarks|build|dist|runs|tests|venv)/' && \
	$(BIN)/lint-imports --config litpolicy/pyproject.toml --no-cache

.venv/product: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# TRL 1.12 is the last release with PPO. It is kept apart, for the one test and the one benchmark that compare with it.
.venv/dev: .venv/product
	$(INSTALL) --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/trl-1.12 trl==1.12.0
	touch $@
