# Running, installing and packing the programs.

.PHONY: deps run install dist deb

deps:
	@$(DEPS) build test lint

MODEL ?= HuggingFaceTB/SmolVLM-256M-Instruct
HAS_GPU = $(filter GPU,$(shell nvidia-smi --list-gpus 2>/dev/null))
USES_GPU = $(and $(NVCC),$(HAS_GPU))

# At the models' own settings a photograph takes minutes on a CPU.
run:
	@$(DEPS) build
	@$(MAKE) $(if $(USES_GPU),all,programs)
	$(if $(NVCC),,$(if $(HAS_GPU),@echo 'Serving on the CPU though there is a GPU: $(NO_NVCC)'))
	$(BUILD)/bin/tessera serve $(MODEL) $(if $(USES_GPU),,--small-pictures) $(ARGS)

PREFIX ?= /usr/local

install: all
	install -D -t '$(DESTDIR)$(PREFIX)/bin' $(PROGRAMS)
	$(if $(NVCC),install -D -m 644 -t '$(DESTDIR)$(PREFIX)/lib/tessera' $(CUDA_LIBRARY))
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/share/doc/tessera' README.md docs/*
	sed -i 's|](docs/|](|g' '$(DESTDIR)$(PREFIX)/share/doc/tessera/README.md'
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/share/doc/tessera/examples' systemd/tessera.env \
	    deploy/monitoring/*
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/lib/systemd/system' systemd/*.service systemd/*.target
	install -D -m 644 systemd/tessera.sysusers '$(DESTDIR)$(PREFIX)/lib/sysusers.d/tessera.conf'

VERSION := $(shell sed -n 's/.*TESSERA_VERSION "\(.*\)"/\1/p' lib/base/version.h)
DIST := $(BUILD)/dist/tessera-$(VERSION)-linux-$(shell uname -m)

# EXTRA_PROGRAMS= adds others to the tree's bin/, such as tests to take to a GPU host.
dist:
	@$(DEPS) build
	@rm -rf $(DIST)
	@$(MAKE) install $(EXTRA_PROGRAMS) DESTDIR=$(DIST) PREFIX=
	$(if $(EXTRA_PROGRAMS),install -t $(DIST)/bin $(EXTRA_PROGRAMS))
	deploy/bundle.sh $(DIST)
	tar -C $(dir $(DIST)) --owner=0 --group=0 --sort=name -czf $(DIST).tar.gz $(notdir $(DIST))
	$(if $(NVCC),,@echo 'The tarball has no CUDA backend: $(NO_NVCC)')

MAINTAINER ?= Tessera maintainers <maintainers@tessera.invalid>

deb:
	@$(DEPS) build deb
	@rm -rf $(BUILD)/deb
	@$(MAKE) install DESTDIR=$(BUILD)/deb/tree PREFIX=/usr
	deploy/debian/package.sh $(BUILD)/deb/tree $(VERSION) '$(MAINTAINER)'
	$(if $(NVCC),,@echo 'The package has no CUDA backend: $(NO_NVCC)')
