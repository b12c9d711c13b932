/* adapter_config.h: the settings of a PEFT LoRA adapter. One thread. */
#pragma once

#include "lib/base/json.h"
#include "lib/checkpoint/patterns.h"

/* A number that some modules have their own value of. */
struct by_module {
    double fallback, *values;
    struct patterns modules;
};

struct adapter_config {
    struct by_module rank, alpha;
    bool rank_stabilised;
    struct patterns parameters; /* tensors that are adapted by their own names, as experts are */
    bool experts_transposed;
};

/* Reads dir/adapter_config.json. Free it whether or not this fails. */
enum status adapter_config_read(struct adapter_config *c, const char *dir, struct error *err);
void adapter_config_free(struct adapter_config *c);

uint32_t adapter_config_rank(const struct adapter_config *c, const char *module);
/* What multiplies the product of the module's two factors. */
float adapter_config_scale(const struct adapter_config *c, const char *module);
