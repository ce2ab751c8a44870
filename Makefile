PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Tests start hundreds of Python processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo chaos chaos-mutants lint format docs upgrade clean
.PHONY: test test-faults test-integrations test-stores test-helm test-lowest test-newest test-benchmarks
.PHONY: test-store-latest test-store-valkey test-store-cluster
.PHONY: bench bench-scale bench-fleet bench-replan bench-frameworks bench-designs bench-overload bench-everyday

demo: $(READY)
	$(BIN)/rescind demo

# Tests spend much of their time waiting, so there are more processes than cores.
WORKERS ?= 5
# No test uses these plugins, and each worker would take a second to import them.
NO_PLUGINS := -p no:schemathesis -p no:langsmith_plugin
PARALLEL := -n $(WORKERS) --dist worksteal $(NO_PLUGINS)
PYTEST := $(BIN)/pytest $(PARALLEL)

test: $(READY)
	$(PYTEST) $(addprefix tests/,unit sdk tools conversations scenarios server security formats) $(ARGS)

test-faults: $(READY)
	$(PYTEST) tests/faults --ignore tests/faults/test_chaos_mutants.py $(ARGS)

test-integrations: $(READY)
	$(PYTEST) $(addprefix tests/,api cli console targets integrations docs) $(ARGS)

test-benchmarks: $(READY)
	$(PYTEST) tests/benchmarks $(ARGS)

chaos: $(READY)
	$(BIN)/rescind chaos $(ARGS)

chaos-mutants: $(READY)
	$(BIN)/pytest tests/faults/test_chaos_mutants.py $(ARGS)

# The other suites run on the Redis that `rescind dev` finds. The latest Redis and Valkey come from conda-forge.
STORE_TESTS := tests/scenarios tests/faults/test_topologies.py::test_the_store_is_the_one_that_was_asked_for
# These stop, restore or reconfigure a single server.
SERVER_TESTS := \
	tests/faults/test_rollback.py::test_a_cancel_and_its_account_survive \
	tests/faults/test_rollback.py::test_a_plain_restart_costs_nothing \
	tests/faults/test_splits.py::test_a_crash_of_everything_needs_nobody_and_leaves_no_doubt \
	tests/faults/test_splits.py::test_an_unjournalled_stop_that_is_lost_with_its_replica_closes_the_partition \
	tests/faults/test_durability.py::test_a_full_redis_takes_stops_reports_and_heartbeats_even_after_a_restart

test-stores: test-store-latest test-store-valkey test-store-cluster

test-store-latest test-store-valkey: test-store-%: $(READY)
	RESCIND_TEST_STORE=$* $(PYTEST) $(STORE_TESTS) $(SERVER_TESTS) $(ARGS)

test-store-cluster: $(READY)
	RESCIND_TEST_STORE=cluster $(PYTEST) $(STORE_TESTS) $(ARGS)

test-helm: $(READY)
	RESCIND_TEST_HELM=1 $(BIN)/pytest -n 2 --dist loadfile $(NO_PLUGINS) tests/deploy $(ARGS)

# These meet each dependency. They run in an environment of their own, with other versions than the locked ones.
VERSION_TESTS := $(addprefix tests/,scenarios/test_fence.py api/test_agents.py sdk/test_policy.py sdk/test_stopping.py \
	cli/test_id_lists.py tools/test_subagents.py integrations/test_frameworks.py integrations/test_mcp.py \
	faults/test_nats_credentials.py)
INSTALL_EXTRAS := --editable '.[a2a,http,langchain,mcp,openai-agents,pydantic-ai,pytest,sql]' pytest-timeout pytest-xdist

.venv/lowest/.ready: pyproject.toml | $(BIN)/pip
	$(BIN)/python scripts/lowest.py > .venv/lowest.txt
	$(BIN)/python scripts/bootstrap.py .venv/lowest --constraint .venv/lowest.txt $(INSTALL_EXTRAS)
	touch $@

test-lowest: .venv/lowest/.ready
	.venv/lowest/bin/pytest $(PARALLEL) $(VERSION_TESTS) $(ARGS)

# Past the upper bounds too, to see whether they can be raised.
test-newest: $(READY)
	$(BIN)/python scripts/bootstrap.py .venv/newest --upgrade --upgrade-strategy eager $(INSTALL_EXTRAS)
	.venv/newest/bin/pip install --quiet --upgrade $$($(BIN)/python scripts/lowest.py | cut -d = -f 1)
	.venv/newest/bin/pytest $(PARALLEL) $(VERSION_TESTS) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m scripts.lint_javascript

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python -m scripts.lint_javascript --fix

docs: $(READY)
	$(BIN)/python -m scripts.manual

bench: $(READY)
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-everyday: $(READY)
	$(BIN)/python -m benchmarks.everyday $(ARGS)

bench-scale: $(READY)
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-fleet: $(READY)
	$(BIN)/python -m benchmarks.fleet $(ARGS)

bench-overload: $(READY)
	$(BIN)/python -m benchmarks.overload $(ARGS)

bench-replan: $(READY)
	$(BIN)/python -m benchmarks.replan $(ARGS)

bench-frameworks: $(READY)
	$(BIN)/python -m benchmarks.frameworks $(ARGS)

bench-designs: $(READY)
	$(BIN)/python -m benchmarks.designs $(ARGS)

upgrade:
	rm -rf .venv
	$(PYTHON) scripts/bootstrap.py .venv --editable '.[dev]'
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable; } > .venv/constraints.txt
	mv .venv/constraints.txt constraints.txt

clean:
	rm -rf .venv build dist node_modules workers/typescript/node_modules workers/typescript/dist

# Apart, so that the two environments can be filled at the same time.
$(BIN)/pip:
	$(PYTHON) scripts/bootstrap.py .venv

$(READY): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python scripts/bootstrap.py .venv --constraint constraints.txt --editable '.[dev]'
	touch $@
