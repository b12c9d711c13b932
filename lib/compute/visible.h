/* visible.h: the keys that a query attends to, for both backends. */
#pragma once

#include "lib/compute/ops.h"

struct key_range {
    uint32_t begin, end;
};

/* For the sequence's token-th query. Neither end ever moves back from one query to the next. */
static inline HOST_AND_DEVICE struct key_range
visible_keys(const struct attention_op *op, const struct attention_seq *seq, uint32_t token) {
    uint32_t own = seq->kv_len - seq->q_len + token;
    struct key_range keys = {0, op->causal ? own + 1 : seq->kv_len};
    if (op->window && op->causal) {
        keys.begin = keys.end - MIN(keys.end, op->window);
    } else if (op->window) {
        keys.begin = own - own % op->window;
        keys.end = MIN(keys.end, keys.begin + op->window);
    }
    return keys;
}
