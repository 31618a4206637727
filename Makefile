BIN := .venv/bin
UV := scripts/uv
PYTEST := $(BIN)/python -m pytest $(ARGS)
OUT ?= build
WHEELS ?= build/gpu-wheels
GSM8K ?= ../shared/data/gsm8k

.PHONY: run setup test test-all unit e2e e2e-images faults gpu gpu-wheels gpu-offline gpu-rehearsal bugs bench bench-gpu lint format generate lock rig

run: setup ## Train the quickstart on this machine
	$(BIN)/rljob run examples/quickstart.yaml $(ARGS)

setup: .venv/installed ## Make .venv

.venv/installed: pyproject.toml requirements.lock
	$(UV) venv --quiet --allow-existing --python '>=3.11,<3.14' .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint requirements.lock --editable '.[vllm,operator,dev]'
	touch $@

test: rig ## What every change must pass
	$(PYTEST) --numprocesses 2 --dist loadgroup tests

test-all: rig ## That, and every long test
	$(PYTEST) --long tests

unit: setup ## The tests that need no model, Ray or cluster
	$(PYTEST) tests/unit

e2e: rig ## The cluster tests alone
	$(PYTEST) tests/e2e

e2e-images: setup ## Build and push both images, and follow the manual with them
	RLJOB_TEST_BUILT_IMAGES=1 $(PYTEST) --long tests/e2e/test_manual.py tests/e2e/test_training.py::test_a_job_learns_in_pods_and_leaves_nothing_behind

faults: rig ## The whole fault suite, or one job of it with ARGS="-k bucket"
	@$(PYTEST) --faults --long --capture=tee-sys tests/e2e/test_faults.py tests/e2e/test_sandbox_faults.py

gpu: setup ## The tests that need GPUs
	$(PYTEST) --gpu tests/gpu

gpu-wheels: setup ## Gather in $(WHEELS) what gpu-offline needs on a machine without a network
	scripts/gpu-wheels $(WHEELS) $(GSM8K)

gpu-offline: ## Test and measure on one GPU, with the python3 that is there; writes $(OUT)/gpu-offline.json
	python3 -m benchmarks.gpu_offline $(WHEELS) $(OUT)/gpu-offline.json

gpu-rehearsal: gpu-wheels ## gpu-offline on a CPU, with no network and only that machine's packages
	tests/rig/gpu-rehearsal

bugs: rig ## Put each known silent bug into a copy of the source, and see that its test fails
	$(BIN)/python -m tests.silent_bugs $(ARGS)

bench: rig ## The benchmarks, or those named in ARGS; writes build/bench.json
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: setup ## Those of them that a GPU bears on, on one GPU
	RLJOB_BENCH_GPU=1 $(BIN)/python -m benchmarks $(ARGS)

# Test pods cannot write bytecode. Where the kernels cannot be built, the tests that need them skip and say why.
rig: setup
	$(BIN)/python -m compileall -q cli crds operator sandbox workload
	-tests/rig/vllm-cpu .venv

lint: setup ## ruff, mypy, import-linter, helm lint, and that generated files are current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	tests/rig/tools helm lint --strict helm/rljob
	$(BIN)/python scripts/generate.py --check

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

generate: setup ## Write the CRD, the reference and the dashboard
	$(BIN)/python scripts/generate.py

lock: ## Bring requirements.lock in line with pyproject.toml
	$(UV) pip compile --quiet --all-extras --python-version 3.11 --no-annotate --custom-compile-command 'make lock' \
		pyproject.toml --output-file requirements.lock
