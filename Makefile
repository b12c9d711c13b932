# make            build the programs, and the CUDA backend if there is nvcc
# make run        install what is missing, build, pull MODEL and serve it with ARGS
# make test       all quick tests; also lint, parity, test-e2e, test-gpu, fuzz, bench and soak
# make deps       install the system packages for all of those
# make install    into PREFIX, under DESTDIR
# make dist       a tarball that runs without installing anything
# make deb        a Debian package, with the systemd units
# docs/running.md, docs/operations.md and docs/testing.md say more.

BUILD ?= build$(if $(SANITIZE),/sanitize)
# V=1 shows each command in full.
SAY = $(if $(V),,@echo '  $(patsubst $(BUILD)/%,%,$@)' &&)
DEPS := deploy/deps.sh
NO_NVCC := nvcc was not found. Install the CUDA Toolkit from developer.nvidia.com/cuda-downloads \
           and put its bin folder on PATH, or set NVCC.

.DEFAULT_GOAL := all
.SECONDARY:
.DELETE_ON_ERROR:
MAKEFLAGS += --no-builtin-rules --no-print-directory
ifeq ($(MAKELEVEL),0)
MAKEFLAGS += --jobs=$(shell nproc)
endif
# Several goals run in the order given: `make clean all` and `make lint test` would otherwise race.
ifneq ($(and $(word 2,$(MAKECMDGOALS)),$(filter bench clean deb deps dist fuzz lint parity run soak \
                                                test test-e2e test-gpu,$(MAKECMDGOALS))),)
.NOTPARALLEL:
endif

include mk/build.mk mk/cuda.mk mk/check.mk mk/fuzz.mk mk/ship.mk

.PHONY: all programs clean
all: programs $(CUDA_LIBRARY)
programs: $(PROGRAMS)
	@:

clean:
	rm -rf $(BUILD)
