# Every target but gpu-check builds .venv first, from the pinned versions in constraints.txt.
PYTHON ?= python3
BIN := "$(CURDIR)/.venv/bin"
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
APART := $(BIN)/python -m pip install --quiet --no-deps --upgrade --target

SIMULATED := $(BIN)/python tests/simulated_cuda/run.py
# A file stays on one worker, since its tests may share a trained run. The slow folders go first.
BY_FILE := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: setup iql test test-cpu test-gpu gpu-check vllm-check lint quick docs

setup: .venv/product

iql: .venv/product
	$(BIN)/python cli.py fit --config iql.yaml $(ARGS)

test: test-cpu test-gpu

test-cpu: .venv/dev
	CUDA_VISIBLE_DEVICES= $(BY_FILE) --ignore tests/gpu $(ARGS)

# On two simulated GPUs, or with a CUDA build of torch on the real ones.
test-gpu: .venv/dev
	$(SIMULATED) $(BIN)/pytest -n 2 --dist worksteal -rs tests/gpu $(ARGS)

# It installs nothing, since GPU nodes are often offline: it takes .venv if there is one, or else $(PYTHON).
gpu-check:
	$(if $(wildcard .venv/product),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

# The tests of the vLLM sampler against the real server, on a CPU. It is installed in the folder VLLM if it is not there.
VLLM ?= .venv/vllm
vllm-check: .venv/dev
	test -f "$(VLLM)"/lib/python3*/site-packages/vllm/_C_AVX2.abi3.so || \
		PYTHON=$(PYTHON) tests/support/rollouts/servers/install.sh "$(VLLM)"
	LITPOLICY_TEST_VLLM="$$(cd "$(VLLM)" && pwd)" CUDA_VISIBLE_DEVICES= $(BIN)/pytest \
		tests/*/rollouts/test_vllm_*.py $(ARGS)

# Lint, types, and the tests that train no job through the command line.
quick: lint
	CUDA_VISIBLE_DEVICES= $(BY_FILE) -q tests/unit $(ARGS)

# Writes docs/keys.md, the reference of keys, from the constructors.
docs: .venv/dev
	$(BIN)/python docs/keys.py

# mypy and import-linter need the checkout to be called litpolicy, so they see it through a link.
lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/litpolicy" && cd "$$link" && \
	$(BIN)/mypy --config-file litpolicy/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" -p litpolicy \
		--exclude '^litpolicy/(benchmarks|build|dist|docs|examples|runs|tests|venv)/' && \
	$(BIN)/lint-imports --config litpolicy/pyproject.toml --no-cache

# A .venv whose first installation did not finish is made anew. One that the user has made is kept.
.venv/product: pyproject.toml constraints.txt
	test -x $(BIN)/python -a ! -e .venv/unfinished || { \
		$(PYTHON) -m venv --clear .venv; made=$$?; touch .venv/unfinished; exit $$made; }
	$(BIN)/python .ci/check_system.py
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(BIN)/python -m ensurepip
	$(INSTALL) --editable .
	rm -f .venv/unfinished
	touch $@

# Two peers that tests compare with are kept apart: TRL 1.12, the last release with PPO, and d3rlpy, which pins an old
# Gymnasium. So is Triton, whose interpreter runs the GPU's kernels in a test. APART installs just what is named.
.venv/dev: .venv/product
	$(INSTALL) --editable '.[dev]'
	$(APART) .venv/trl-1.12 trl==1.12.0
	$(APART) .venv/triton triton==3.7.1
	$(APART) .venv/d3rlpy d3rlpy==2.8.1 colorama==0.4.6 dataclasses-json==0.6.7 gym==0.26.2 gym-notices==0.1.0 \
		marshmallow==3.26.2 structlog==26.1.0 typing-inspect==0.9.0
	touch $@
