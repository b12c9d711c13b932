/* model.h: which decision contract a checkpoint has, and what that contract takes from its files.
 * Read-only once open, so any thread may use it. */
#pragma once

#include "router/api/request.h"

enum { DECISION_MOST_OPTIONS = 255, DECISION_LETTERS = 26 };

struct decision_model {
    const struct contract *contract;
    char *name;           /* in the listing */
    const char *identity; /* in replies */
    const struct tokenizer *tokenizer;
    struct tokenizer *resplit; /* that one, if it is not the checkpoint's own; or NULL */
    uint32_t max_tokens;       /* in one prompt */
    json_t *picture_sizes;     /* as mm_processor_kwargs; NULL if it takes no pictures */
    uint32_t max_pixels;       /* in a resized picture */

    /* Option k is written as codes[k], and scored by rows[k] of the head or of the readout. */
    char codes[DECISION_MOST_OPTIONS][3];
    uint32_t rows[DECISION_MOST_OPTIONS];
    bool from_head, bidirectional, bf16_logits;
    float temperature;
};

/* Sets service->decision, or leaves it NULL for a checkpoint with no contract. The rest of the
 * service must be set, and outlive it. `lora` is the adapter's folder, or NULL. */
enum status decision_model_open(struct service *service, const struct checkpoint *ckpt,
                                const char *lora, struct error *err);
void decision_model_close(struct decision_model *m); /* accepts NULL */
