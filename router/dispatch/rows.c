#include "router/dispatch/rows.h"

#include "lib/base/macros.h"

void rows_send(struct row_sink *sink, uint32_t span, const struct row_run *run, uint32_t from) {
    uint32_t piece = MAX(1, LINK_ROWS_PIECE_BYTES / run->row_bytes);
    uint32_t end = run->first_row + run->count;
    Pb__Rows body = PB__ROWS__INIT;
    body.key = &sink->key;
    body.span = span;
    body.type = run->type;
    for (body.first_row = MAX(from, run->first_row); body.first_row < end;
         body.first_row += piece) {
        body.rows.data = run->data + (body.first_row - run->first_row) * run->row_bytes;
        body.rows.len = MIN(piece, end - body.first_row) * run->row_bytes;
        if (sink->job->encode_only)
            sink->actions->rows(sink->job->owner, &body);
        else
            sink->actions->send(sink->link, LINK_MESSAGE_OF(ROWS, rows, &body));
    }
}

void rows_send_given(struct row_sink *sink, const Pb__WantRows *want) {
    const struct given_rows *given = sink->job->given;
    const struct prompt *prompt = sink->job->prompt;
    for (size_t i = 0; i < want->n_spans; i++) {
        uint32_t span = want->spans[i];
        if (span >= prompt->n_spans)
            continue;
        struct row_run run = {0, prompt->spans[span].rows, given->type, given->row_bytes,
                              given->data + given->first_rows[span] * given->row_bytes};
        rows_send(sink, span, &run, 0);
    }
}
