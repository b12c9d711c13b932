/* cpu.h: the CPU backend: float32 arithmetic on the stored weights, but see amx.h. It is the
 * default without a GPU, and the oracle for every CUDA kernel. Ops have finished when they return.
 */
#pragma once

#include "lib/compute/ops.h"

/* With 0 threads, the group's ranks divide the cores that the process may use. Never fails. */
struct device *cpu_open(uint32_t threads, const struct group *group);
/* For a tensor, not yet written, that will be read whole again and again. Only a hint. */
void cpu_prefer_huge_pages(struct tensor t);
