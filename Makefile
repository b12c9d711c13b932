BUILD ?= build
# V=1 shows each command in full.
SAY = $(if $(V),,@echo '  $(patsubst $(BUILD)/%,%,$@)' &&)

.DEFAULT_GOAL := all
.SECONDARY:
.DELETE_ON_ERROR:
MAKEFLAGS += --no-builtin-rules

include mk/build.mk mk/cuda.mk

.PHONY: all clean
all: $(PROGRAMS) $(CUDA_LIBRARY)

clean:
	rm -rf $(BUILD)
