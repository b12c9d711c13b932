#include "router/dispatch/rows.h"

#include "lib/base/macros.h"

uint32_t rows_send_piece(struct row_sink *sink, uint32_t span, const struct row_run *run,
                         uint32_t from) {
    uint32_t most = link_piece_rows(run->row_bytes);
    uint32_t count = MIN(most, run->first_row + run->count - from);
    Pb__Rows body = PB__ROWS__INIT;
    body.key = &sink->key;
    body.span = span;
    body.type = run->type;
    body.first_row = from;
    body.rows.data = run->data + (from - run->first_row) * run->row_bytes;
    body.rows.len = count * run->row_bytes;
    if (sink->job->encode_only)
        sink->job->actions->rows(sink->job->owner, &body);
    else
        sink->actions->send(sink->link, LINK_MESSAGE_OF(ROWS, rows, &body));
    return count;
}
