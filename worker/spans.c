#include "worker/spans.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

struct piece {
    struct piece *next;
    uint32_t start, rows; /* in the prompt */
    enum dtype type;
    size_t row_bytes;
    uint8_t *data;
};

enum status spans_check(const Pb__Submit *submit, struct error *err) {
    uint64_t end = 0;
    for (size_t i = 0; i < submit->n_spans; i++) {
        const Pb__Span *span = submit->spans[i];
        bool in_order = span->start >= end;
        end = (uint64_t)span->start + span->rows;
        if (!in_order || span->rows == 0 || end > submit->prompt_len)
            return error_set(err, ST_INVALID,
                             "spans[%zu] is empty, out of order or outside the prompt", i);
    }
    return ST_OK;
}

void spans_init(struct spans *s, const Pb__Submit *submit, struct row_budget *budget) {
    *s = (struct spans){.items = xcalloc(submit->n_spans, sizeof *s->items),
                        .count = (uint32_t)submit->n_spans,
                        .budget = budget};
    budget->users++;
    for (uint32_t i = 0; i < s->count; i++) {
        const Pb__Span *span = submit->spans[i];
        s->items[i] = (struct span){.start = span->start, .rows = span->rows};
        if (span->content.len == CONTENT_BYTES)
            memcpy(s->items[i].content, span->content.data, CONTENT_BYTES);
    }
}

static void release(struct spans *s, struct span *span) {
    while (span->first) {
        struct piece *piece = span->first;
        span->first = piece->next;
        free(piece->data);
        free(piece);
    }
    if (span->held)
        s->budget->used -= span->rows;
    span->held = false;
    span->arrived = 0;
}

void spans_fini(struct spans *s) {
    for (uint32_t i = 0; i < s->count; i++)
        release(s, &s->items[i]);
    free(s->items);
    if (--s->budget->users == 0)
        free(s->budget);
}

bool spans_can_hold(const struct spans *s, uint32_t index, uint64_t beside) {
    return s->budget->used == beside || s->budget->used + s->items[index].rows <= s->budget->limit;
}

void spans_hold(struct spans *s, uint32_t index) {
    s->items[index].held = true;
    s->budget->used += s->items[index].rows;
    s->awaited++;
}

enum status spans_receive(struct spans *s, Pb__Rows *rows, uint32_t width, struct error *err) {
    if (rows->span >= s->count || !s->items[rows->span].held)
        return error_set(err, ST_INVALID, "rows came for span %u, which was not asked for",
                         rows->span);
    if (rows->type != PB__ROW_TYPE__ROW_F32 && rows->type != PB__ROW_TYPE__ROW_BF16)
        return error_set(err, ST_INVALID, "rows have the unknown type %d", (int)rows->type);
    struct span *span = &s->items[rows->span];
    enum dtype type = rows->type == PB__ROW_TYPE__ROW_F32 ? DTYPE_F32 : DTYPE_BF16;
    size_t row_bytes = width * dtype_size(type), n = rows->rows.len / row_bytes;
    if (n == 0 || rows->rows.len % row_bytes != 0)
        return error_set(err, ST_INVALID, "%zu bytes are not whole rows of %u values",
                         rows->rows.len, width);
    if (rows->first_row != span->arrived || n > span->rows - span->arrived)
        return error_set(err, ST_INVALID, "%zu rows from %u came for a span with %u of its %u", n,
                         rows->first_row, span->arrived, span->rows);

    struct piece *piece = xmalloc(sizeof *piece);
    *piece = (struct piece){.start = span->start + span->arrived,
                            .rows = (uint32_t)n,
                            .type = type,
                            .row_bytes = row_bytes,
                            .data = rows->rows.data};
    rows->rows = (ProtobufCBinaryData){0};
    *(span->first ? &span->last->next : &span->first) = piece;
    span->last = piece;
    span->arrived += piece->rows;
    s->awaited -= span->arrived == span->rows;
    if (span->arrived == span->rows && rows->span < s->next)
        release(s, span);
    return ST_OK;
}

bool spans_drop_last(struct spans *s, uint32_t first) {
    for (uint32_t i = s->count; i-- > MAX(s->next, first);) {
        if (s->items[i].arrived == s->items[i].rows) {
            release(s, &s->items[i]);
            return true;
        }
    }
    return false;
}

void spans_pass(struct spans *s, uint32_t token) {
    for (; s->next < s->count && s->items[s->next].start + s->items[s->next].rows <= token;
         s->next++)
        if (s->items[s->next].arrived == s->items[s->next].rows)
            release(s, &s->items[s->next]);
}

uint32_t spans_ready_until(const struct spans *s, uint32_t from, uint32_t end) {
    for (uint32_t i = s->next; i < s->count && s->items[i].start < end; i++) {
        uint32_t missing = s->items[i].start + s->items[i].arrived;
        if (s->items[i].arrived < s->items[i].rows && s->items[i].start + s->items[i].rows > from)
            return MAX(from, MIN(end, missing));
    }
    return end;
}

uint32_t spans_list_rows(const struct spans *s, uint32_t from, uint32_t end, uint32_t at,
                         struct step_rows *out) {
    uint32_t n = 0;
    for (uint32_t i = s->next; i < s->count && s->items[i].start < end; i++) {
        for (const struct piece *p = s->items[i].first; p && p->start < end; p = p->next) {
            uint32_t low = MAX(from, p->start), high = MIN(end, p->start + p->rows);
            if (low < high)
                out[n++] = (struct step_rows){.at = at + low - from,
                                              .n = high - low,
                                              .type = p->type,
                                              .data = p->data + (low - p->start) * p->row_bytes};
        }
    }
    return n;
}
