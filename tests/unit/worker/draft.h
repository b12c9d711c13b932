/* draft.h: a router's messages about one request, for tests to fill in. */
#pragma once

#include "tests/unit/worker/fake_model.h"
#include "worker/scheduler.h"

enum { DRAFT_MAX_SPANS = 6, DRAFT_MAX_IDS = 3 };

/* Points into itself, so it stays where it was begun. */
struct draft {
    Pb__Submit submit;
    Pb__Key key;
    Pb__Sampling sampling;
    Pb__Readout readout;
    Pb__Span spans[DRAFT_MAX_SPANS], *span_list[DRAFT_MAX_SPANS];
    uint32_t tokens[FAKE_MAX_LEN], stop_tokens[DRAFT_MAX_IDS], bias_tokens[DRAFT_MAX_IDS];
    uint32_t marks[DRAFT_MAX_IDS], readout_rows[DRAFT_MAX_IDS];
    uint64_t contents[DRAFT_MAX_SPANS][CONTENT_BYTES / sizeof(uint64_t)];
    float bias_values[DRAFT_MAX_IDS];
};

/* A valid text request whose prompt is all zeros. */
void draft_begin(struct draft *d, uint64_t request, uint32_t prompt_len, uint32_t max_tokens);
/* Its rows follow from contents[i][0], which may be changed. */
void draft_add_span(struct draft *d, uint32_t start, uint32_t rows);
/* Ends it in a readout of the first n of readout_rows. */
void draft_read_out(struct draft *d, const struct runner_info *model, uint32_t n);
/* Holds it to a grammar in which no two tokens in a row are from the same third of the vocabulary,
 * and the first is not from the first third. */
void draft_constrain(struct draft *d);
/* What that grammar allows after a token, as bits; pass 0 for the start. */
uint64_t draft_allowed_after(uint32_t token);
const Pb__Vocabulary *draft_vocabulary(void);
/* The value that fills the row of a prompt token. Exact in bf16. */
uint32_t draft_row_value(const struct draft *d, uint32_t token);
/* The caller frees the bytes, unless the scheduler has taken them. */
Pb__Rows draft_rows(struct draft *d, uint32_t span, uint32_t first_row, uint32_t n,
                    enum dtype type);
