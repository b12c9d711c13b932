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
    Pb__Span spans[DRAFT_MAX_SPANS], *span_list[DRAFT_MAX_SPANS];
    uint32_t tokens[FAKE_MAX_LEN], stop_tokens[DRAFT_MAX_IDS], bias_tokens[DRAFT_MAX_IDS];
    uint32_t marks[DRAFT_MAX_IDS];
    uint64_t contents[DRAFT_MAX_SPANS][CONTENT_BYTES / sizeof(uint64_t)];
    float bias_values[DRAFT_MAX_IDS];
};

/* A valid text request whose prompt is all zeros. */
void draft_begin(struct draft *d, uint64_t request, uint32_t prompt_len, uint32_t max_tokens);
/* Its rows follow from contents[i][0], which may be changed. */
void draft_add_span(struct draft *d, uint32_t start, uint32_t rows);
/* The value that fills the row of a prompt token. Exact in bf16. */
uint32_t draft_row_value(const struct draft *d, uint32_t token);
/* The caller frees the bytes, unless the scheduler has taken them. */
Pb__Rows draft_rows(struct draft *d, uint32_t span, uint32_t first_row, uint32_t n,
                    enum dtype type);
