/* rows.h: embedding rows on their way from the router to whoever asked for them. No I/O. */
#pragma once

#include "lib/base/dtype.h"
#include "router/dispatch/job.h"

/* Where a job's rows go: to its owner if it is encode_only, and otherwise to a worker. */
struct row_sink {
    const struct dispatch_actions *actions;
    const struct job_spec *job;
    void *link;
    Pb__Key key;
};

/* Some of one span's rows. */
struct row_run {
    uint32_t first_row, count;
    Pb__RowType type;
    size_t row_bytes;
    uint8_t *data;
};

static inline enum dtype rows_dtype(Pb__RowType type) {
    return type == PB__ROW_TYPE__ROW_BF16 ? DTYPE_BF16 : DTYPE_F32;
}

static inline size_t rows_row_bytes(Pb__RowType type, uint32_t width) {
    return width * dtype_size(rows_dtype(type));
}

/* Sends one piece of the run, from the span's row `from` on, and returns its rows. */
uint32_t rows_send_piece(struct row_sink *sink, uint32_t span, const struct row_run *run,
                         uint32_t from);
