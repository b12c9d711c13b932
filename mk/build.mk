# Compiles and links. Each part is every .c file under its folder, so a new file needs no rule.

CFLAGS ?= -O2 -g
PACKAGES := libh2o-evloop libprotobuf-c libpng libjpeg libwebp jansson libpcre2-8 \
            libutf8proc libcurl openssl
SYSTEM_INCLUDES = $(patsubst -I%,-isystem %,$(shell pkg-config --cflags-only-I $(PACKAGES) 2>/dev/null))
SOURCE_FLAGS := -std=c11 -D_GNU_SOURCE -DH2O_USE_LIBUV=0 -I. -I$(BUILD)/gen $(SYSTEM_INCLUDES)
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
# Warnings are errors with the compiler that CI uses. Another's must not stop a user's build.
ifeq ($(shell $(CC) -dumpversion 2>/dev/null),12)
WARNINGS += -Werror
endif
ifdef SANITIZE
SANITIZER_FLAGS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
endif
# --as-needed leaves each program only the libraries it calls.
LIBS := -Wl,--as-needed -lh2o-evloop -lnng -lprotobuf-c -lpng -ljpeg -lwebp -lgif \
        -ljansson -lpcre2-8 -lutf8proc -lcurl -lsystemd -lssl -lcrypto -lz -lm -ldl -pthread
# For `make dist`. Unlike the newer RUNPATH, an RPATH also finds the libraries' own libraries.
RPATH := -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/../lib/tessera'
LINK = $(CC) $(CFLAGS) $(SANITIZER_FLAGS) $(RPATH) $(LDFLAGS) -o $@ $(filter %.o,$^) \
       -Wl,--start-group $(filter %.a,$^) -Wl,--end-group

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(sort $(shell find $(1) -name '*.c' ! -name main.c 2>/dev/null)))
archives = $(patsubst %,$(BUILD)/ar/%.a,$(1))

# part: its name, its folder, and the parts it uses.
define part
USES_$(1) := $(1) $(3)
$(BUILD)/ar/$(1).a: $(call objects,$(2))
endef
$(eval $(call part,base,lib/base,))
$(eval $(call part,options,lib/options,base))
$(eval $(call part,text,lib/text,base))
$(eval $(call part,grammar,lib/grammar,base))
$(eval $(call part,checkpoint,lib/checkpoint,base))
$(eval $(call part,compute,lib/compute,checkpoint base))
$(eval $(call part,proto,proto,options base))
$(eval $(call part,router,router,proto grammar text checkpoint options base))
$(eval $(call part,encoder,encoder,proto compute checkpoint options base))
$(eval $(call part,worker,worker,proto grammar compute checkpoint options base))
$(eval $(call part,deploy,deploy,checkpoint options base))
$(eval $(call part,loadtest,loadtest,base))

PROTO_C := $(BUILD)/gen/proto/tessera.pb-c.c
PROGRAMS := $(BUILD)/bin/tessera $(patsubst %,$(BUILD)/bin/tessera-%,router encoder worker loadtest)
# tests/unit/PART/x_test.c and tests/tools/PART/x.c are programs linked with PART.
UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/*/*_test.c))
TEST_TOOLS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/tools/*/*.c))

$(PROTO_C): proto/tessera.proto
	@mkdir -p $(BUILD)/gen
	$(SAY) protoc-c --c_out=$(BUILD)/gen $<

$(BUILD)/ar/proto.a: $(PROTO_C:.c=.o)
$(PROTO_C:.c=.o): $(PROTO_C)
	$(SAY) $(CC) $(SOURCE_FLAGS) $(CFLAGS) $(SANITIZER_FLAGS) -c -o $@ $<

# The CPU kernels want fused multiply-adds and unrolling, and nothing else may have them: the
# resampler must round exactly as its reference does.
$(BUILD)/obj/lib/compute/cpu/%.o: KERNEL_FLAGS := -O3 -ffp-contract=fast -Wno-psabi

# The assembler embeds these, so the compiler's list of dependencies lacks them.
$(BUILD)/obj/router/web/web.o: $(wildcard $(addprefix router/web/*.,html css js json))

$(BUILD)/obj/%.o: %.c | $(PROTO_C)
	@mkdir -p $(@D)
	$(SAY) $(CC) $(SOURCE_FLAGS) $(WARNINGS) $(CFLAGS) $(KERNEL_FLAGS) $(SANITIZER_FLAGS) \
	    -MMD -MP -c -o $@ $<

$(BUILD)/ar/%.a:
	@mkdir -p $(@D) && rm -f $@
	$(SAY) $(AR) rcs $@ $^

$(BUILD)/bin/tessera: $(BUILD)/obj/deploy/main.o $(call archives,$(USES_deploy))
	@mkdir -p $(@D)
	$(SAY) $(LINK) $(LIBS)

.SECONDEXPANSION:
$(BUILD)/bin/tessera-%: $(BUILD)/obj/%/main.o $$(call archives,$$(USES_$$*))
	@mkdir -p $(@D)
	$(SAY) $(LINK) $(LIBS)

# Other .c files in a test's folder are helpers that every test there is linked with.
test_helpers = $(patsubst %.c,$(BUILD)/obj/%.o,$(filter-out %_test.c,$(wildcard tests/unit/$(1)/*.c)))
$(BUILD)/tests/unit/%: $(BUILD)/obj/tests/unit/%.o $$(call test_helpers,$$(*D)) \
                       $$(call archives,$$(USES_$$(*D)))
	@mkdir -p $(@D)
	$(SAY) $(LINK) $(LIBS) -lcmocka

$(BUILD)/tests/tools/%: $(BUILD)/obj/tests/tools/%.o $$(call archives,$$(USES_$$(*D)))
	@mkdir -p $(@D)
	$(SAY) $(LINK) $(LIBS)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
