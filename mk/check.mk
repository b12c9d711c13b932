# Tests and linters. Each public target first installs what it lacks, and then calls make again,
# because the compiler's flags are worked out from the installed packages when make starts.

# PYTHON= names an interpreter that already has the requirements, in place of a new environment.
TEST_PYTHON := $(or $(PYTHON),$(BUILD)/venv/test/bin/python)
PARITY_PYTHON := $(or $(PYTHON),$(BUILD)/venv/parity/bin/python)
TEST_ENV := $(if $(PYTHON),,$(BUILD)/venv/test/installed)
PARITY_ENV := $(if $(PYTHON),,$(BUILD)/venv/parity/installed)
IN_BUILD := TESSERA_BUILD=$(abspath $(BUILD))

$(BUILD)/venv/test/installed: tests/requirements.txt
$(BUILD)/venv/parity/installed: tests/requirements-parity.txt tests/requirements.txt
$(BUILD)/venv/%/installed:
	@echo 'Installing $< into $(@D)'
	@python3 -m venv --clear $(@D)
	@$(@D)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

.PHONY: test test-e2e test-gpu parity bench soak lint unit-tests test-programs

unit-tests: $(UNIT_TESTS)
	@:
test-programs: programs $(UNIT_TESTS) $(TEST_TOOLS)

test:
	@$(DEPS) build test
	@$(MAKE) test-programs $(TEST_ENV)
	@$(MAKE) unit-tests SANITIZE=1 BUILD=$(BUILD)/sanitize
	@$(MAKE) fuzzers
	@$(IN_BUILD) $(TEST_PYTHON) tests/run.py $(UNIT_TESTS) \
	    $(patsubst $(BUILD)/%,$(BUILD)/sanitize/%,$(UNIT_TESTS))

test-e2e:
	@$(DEPS) build test
	@$(MAKE) programs $(TEST_TOOLS) $(TEST_ENV)
	$(IN_BUILD) $(TEST_PYTHON) -m pytest tests/e2e $(ARGS)

test-gpu:
	$(if $(NVCC),,$(error $(NO_NVCC)))
	@$(DEPS) build test
	@$(MAKE) all test-programs $(PARITY_ENV)
	$(IN_BUILD) PYTHON=$(PARITY_PYTHON) tests/gpu/run.sh $(ARGS)

parity:
	@$(DEPS) build test
	@$(MAKE) programs $(TEST_TOOLS) $(PARITY_ENV)
	$(IN_BUILD) $(PARITY_PYTHON) -m pytest tests/reference $(ARGS)

soak:
	@$(DEPS) build test
	@$(MAKE) programs
	$(IN_BUILD) PYTHONPATH=tests/e2e python3 loadtest/soak.py $(ARGS)

# In bin/, because a program finds the CUDA backend from its own folder.
BENCH_TOOLS := $(BUILD)/tests/tools/router/plan \
               $(BUILD)/tests/tools/encoder/time_tower $(patsubst %.c,$(BUILD)/%,$(wildcard tests/tools/compute/time_*.c))

bench:
	$(if $(NVCC),,$(error $(NO_NVCC)))
	@$(DEPS) build test
	@$(MAKE) all $(BENCH_TOOLS) $(PARITY_ENV)
	@install -t $(BUILD)/bin $(BENCH_TOOLS)
	$(IN_BUILD) PYTHONPATH=loadtest:tests/e2e:tests/reference $(PARITY_PYTHON) -m bench $(ARGS)

# Releases of clang-format disagree about layout, so both tools are named with their version.
CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-14
sources = $(sort $(shell find deploy encoder lib loadtest proto router tests worker -regex '$(1)'))
TIDIED := $(patsubst %.c,$(BUILD)/tidy/%.ok,$(call sources,.*\.c))

.PHONY: lint-format lint-tidy lint-python lint-shell lint-cuda
lint:
	@$(DEPS) build test lint
	@$(MAKE) --keep-going lint-format lint-python lint-shell lint-cuda lint-tidy

lint-format:
	$(SAY) $(CLANG_FORMAT) --dry-run --Werror $(call sources,.*\.\(c\|h\|cu\|cuh\))

lint-tidy: $(TIDIED)
# The object stands for the headers that the source includes, and for the compiler's warnings.
$(BUILD)/tidy/%.ok: %.c $(BUILD)/obj/%.o .clang-tidy
	@mkdir -p $(@D)
	$(SAY) $(CLANG_TIDY) --quiet $< -- $(SOURCE_FLAGS) -fno-caret-diagnostics && touch $@

lint-python: $(TEST_ENV)
	$(TEST_PYTHON) -m ruff check --no-cache loadtest tests
	$(TEST_PYTHON) -m ruff format --no-cache --check loadtest tests
	$(TEST_PYTHON) -m mypy --cache-dir $(BUILD)/mypy

lint-shell:
	$(SAY) shellcheck .ci/run $(wildcard deploy/debian/p*rm) deploy/debian/postinst \
	    $(call sources,.*\.sh)

lint-cuda: $(CUDA_LIBRARY)
	$(if $(NVCC),,@echo 'The CUDA sources were not compiled: $(NO_NVCC)')
