/* adapter.h: a PEFT LoRA adapter, as what it changes in each of a checkpoint's tensors.
 *
 * A module's name depends on the class that the adapter was trained on, so names are compared
 * without the wrappers that classes differ in, such as `model.` and `language_model.`. What it
 * returns lives until close. One thread. */
#pragma once

#include "lib/base/buf.h"
#include "lib/checkpoint/safetensors.h"

/* Entry (i, j) of expert e is data[e * expert_step + i * step + j * rank_step]. */
struct factor {
    const char *data; /* not aligned */
    enum dtype type;
    size_t step, rank_step, expert_step;
};

/* Adds to entry (r, c) of a matrix the sum over j < rank of scale * rows(r, j) * cols(c, j). */
struct low_rank {
    uint32_t rank; /* 0: nothing */
    float scale;
    struct factor rows, cols;
    uint64_t height; /* of each expert's matrix, in a stack of them; otherwise of the whole */
};

struct change {
    const struct stored_tensor *replacement; /* optional; it has the stored tensor's shape */
    struct low_rank update;
};

struct adapter;

/* Refuses a setting that merging cannot honour, and a tensor that fits nothing in `base`. Without a
 * base, it reads only the settings and changes nothing. NULL on failure. */
struct adapter *adapter_open(const char *dir, const struct safetensors *base, struct error *err);
void adapter_close(struct adapter *a); /* accepts NULL, as do the rest */

/* All zeros for a tensor that stays as it is. */
struct change adapter_change(const struct adapter *a, const char *tensor);
/* Whether it changes a tensor of this name, or any under a module of this name. */
bool adapter_touches(const struct adapter *a, const char *name);
/* Appends what tells it from other adapters: names, scales and samples of every tensor. */
void adapter_identify(const struct adapter *a, struct buf *out);
