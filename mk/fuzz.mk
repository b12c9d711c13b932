# tests/fuzz/X_fuzz.c is a libFuzzer program, and the other .c files there are its helpers. They are
# built in a folder of their own, by a make that has FUZZ=1.

FUZZ_CC ?= clang-14
FUZZERS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/fuzz/*_fuzz.c))
FUZZ_HELPERS := $(patsubst %.c,$(BUILD)/obj/%.o,$(filter-out %_fuzz.c,$(wildcard tests/fuzz/*.c)))

.PHONY: fuzzers fuzz

ifdef FUZZ
# Where a kernel randomises addresses widely, this ASan crashes at start in a relocated program.
SANITIZER_FLAGS += -fsanitize=fuzzer-no-link -fno-pie
# Their coverage would only mislead the search.
$(FUZZ_HELPERS): SANITIZER_FLAGS += -fno-sanitize=fuzzer-no-link

# The worker without its models, which would bring the slow build of the kernels.
$(eval $(call part,scheduling,worker -maxdepth 1,))
$(BUILD)/tests/fuzz/%: $(BUILD)/obj/tests/fuzz/%.o $(FUZZ_HELPERS) \
                       $(call archives,scheduling $(USES_router))
	@mkdir -p $(@D)
	$(SAY) $(LINK) -fsanitize=fuzzer -no-pie $(LIBS)

fuzzers: $(FUZZERS)
	@:
else
fuzzers:
	@$(MAKE) fuzzers FUZZ=1 SANITIZE=1 BUILD=$(BUILD)/fuzz CC='$(FUZZ_CC)' CFLAGS='-O1 -g1'
endif

FUZZ_SECONDS ?= 60

fuzz:
	@$(DEPS) build test
	@$(MAKE) fuzzers $(TEST_ENV)
	$(IN_BUILD) TESSERA_FUZZ_SECONDS=$(FUZZ_SECONDS) $(TEST_PYTHON) -m pytest tests/fuzz -rfP $(ARGS)
