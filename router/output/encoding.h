/* encoding.h: a prompt as the model reads it, in a safetensors file: input_ids [S], position_ids
 * [3, 1, S] and image_features [rows, width]. Starts as {0}. No I/O. One thread at a time. */
#pragma once

#include "lib/base/buf.h"
#include "lib/base/dtype.h"
#include "proto/tessera.pb-c.h"
#include "router/prompt/prompt.h"

struct encoding {
    struct buf file; /* complete once every row has been put; the caller may take it */
    const struct prompt *prompt;
    uint32_t width;
    uint32_t *first_rows; /* of each span, and then the number of rows */
    bool typed;           /* the features have the type of the first rows to come */
    enum dtype type;
};

uint64_t encoding_most_bytes(const struct prompt *prompt, uint32_t width);
/* Borrows the prompt. Fails only with ST_NO_MEMORY. */
enum status encoding_open(struct encoding *e, const struct prompt *prompt, uint32_t width,
                          struct error *err);
/* The rows must lie within their span. */
void encoding_put(struct encoding *e, const Pb__Rows *rows);
void encoding_free(struct encoding *e);
