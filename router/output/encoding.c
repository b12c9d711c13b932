#include "router/output/encoding.h"

#include <endian.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "router/dispatch/rows.h"

/* The header is padded with spaces, so that the tensors stay put whichever type it names. */
enum { HEADER_BYTES = 384, ID_BYTES = sizeof(int64_t) };

static size_t features_start(const struct prompt *prompt) {
    return HEADER_BYTES + (size_t)4 * ID_BYTES * prompt->n_tokens;
}

uint64_t encoding_most_bytes(const struct prompt *prompt, uint32_t width) {
    uint64_t rows = 0;
    for (uint32_t i = 0; i < prompt->n_spans; i++)
        rows += prompt->spans[i].rows;
    return features_start(prompt) + rows * width * sizeof(float);
}

static char *put_integer(char *to, uint64_t value) {
    value = htole64(value);
    return mempcpy(to, &value, sizeof value);
}

static void set_type(struct encoding *e, enum dtype type) {
    uint32_t n_tokens = e->prompt->n_tokens, rows = e->first_rows[e->prompt->n_spans];
    size_t ids = (size_t)n_tokens * ID_BYTES, features = (size_t)rows * e->width * dtype_size(type);
    size_t room = HEADER_BYTES - sizeof(uint64_t);
    char *header = put_integer(e->file.data, room);
    size_t len = (size_t)snprintf(
        header, room,
        "{\"input_ids\":{\"dtype\":\"I64\",\"shape\":[%u],\"data_offsets\":[0,%zu]},"
        "\"position_ids\":{\"dtype\":\"I64\",\"shape\":[3,1,%u],\"data_offsets\":[%zu,%zu]},"
        "\"image_features\":{\"dtype\":\"%s\",\"shape\":[%u,%u],\"data_offsets\":[%zu,%zu]}}",
        n_tokens, ids, n_tokens, ids, 4 * ids, type == DTYPE_BF16 ? "BF16" : "F32", rows, e->width,
        4 * ids, 4 * ids + features);
    memset(header + len, ' ', room - len);
    e->type = type;
    e->file.len = features_start(e->prompt) + features;
}

enum status encoding_open(struct encoding *e, const struct prompt *prompt, uint32_t width,
                          struct error *err) {
    size_t capacity = encoding_most_bytes(prompt, width);
    char *file = malloc(capacity);
    if (!file)
        return error_set(err, ST_NO_MEMORY, "no memory for a reply of %zu bytes", capacity);
    *e = (struct encoding){.file = {.data = file, .capacity = capacity},
                           .prompt = prompt,
                           .width = width,
                           .first_rows = xcalloc(prompt->n_spans + 1, sizeof *e->first_rows)};
    for (uint32_t i = 0; i < prompt->n_spans; i++)
        e->first_rows[i + 1] = e->first_rows[i] + prompt->spans[i].rows;
    set_type(e, DTYPE_F32);
    char *to = file + HEADER_BYTES;
    for (size_t i = 0; i < prompt->n_tokens; i++)
        to = put_integer(to, prompt->tokens[i]);
    for (size_t plane = 0; plane < 3; plane++)
        for (size_t i = 0; i < prompt->n_tokens; i++)
            to = put_integer(to, prompt->positions ? prompt->positions[3 * i + plane] : i);
    return ST_OK;
}

void encoding_put(struct encoding *e, const Pb__Rows *rows) {
    enum dtype type = rows_dtype(rows->type);
    if (!e->typed)
        set_type(e, type);
    e->typed = true;
    size_t first = ((size_t)e->first_rows[rows->span] + rows->first_row) * e->width;
    dtype_convert(e->file.data + features_start(e->prompt) + first * dtype_size(e->type), e->type,
                  rows->rows.data, type, rows->rows.len / dtype_size(type));
}

void encoding_free(struct encoding *e) {
    buf_free(&e->file);
    free(e->first_rows);
}
