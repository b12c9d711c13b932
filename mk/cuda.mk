# The CUDA backend: one shared library that the programs load at run time. Built if nvcc is found.

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
# Machine code for Ampere, Ada and Hopper; later cards compile the PTX when they first start.
CUDA_TARGETS ?= -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a \
                -gencode=arch=compute_80,code=compute_80
NVCC_FLAGS := -std=c++17 -O3 -I. $(CUDA_TARGETS) -Werror all-warnings \
              -Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra,-Wno-missing-field-initializers,-Werror
CUDA_OBJECTS := $(patsubst %.cu,$(BUILD)/obj/%.o,$(wildcard lib/compute/cuda/*.cu))
CUDA_LIBRARY := $(if $(NVCC),$(BUILD)/lib/tessera/libtessera-cuda.so)

$(BUILD)/obj/%.o: %.cu
	@mkdir -p $(@D)
	$(SAY) $(NVCC) $(NVCC_FLAGS) -MMD -MP -c -o $@ $<

$(BUILD)/lib/tessera/libtessera-cuda.so: $(CUDA_OBJECTS)
	@mkdir -p $(@D)
	$(SAY) $(NVCC) $(CUDA_TARGETS) -shared -o $@ $^ -lcublasLt
