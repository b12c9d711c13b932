#include "tests/unit/worker/draft.h"

#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "lib/grammar/grammar.h"
#include "lib/grammar/vocabulary.h"

enum { THIRD = FAKE_POISON / 3 };

void draft_begin(struct draft *d, uint64_t request, uint32_t prompt_len, uint32_t max_tokens) {
    *d = (struct draft){
        .submit = PB__SUBMIT__INIT, .key = PB__KEY__INIT, .sampling = PB__SAMPLING__INIT};
    d->key.request = request;
    d->sampling.top_p = d->sampling.repetition_penalty = 1;
    d->sampling.bias_tokens = d->bias_tokens;
    d->sampling.bias_values = d->bias_values;
    d->submit.key = &d->key;
    d->submit.sampling = &d->sampling;
    d->submit.tokens = d->tokens;
    d->submit.n_tokens = d->submit.prompt_len = prompt_len;
    d->submit.max_tokens = max_tokens;
    d->submit.spans = d->span_list;
    d->submit.marks = d->marks;
    d->submit.stop_tokens = d->stop_tokens;
}

void draft_add_span(struct draft *d, uint32_t start, uint32_t rows) {
    Pb__Span *span = &d->spans[d->submit.n_spans];
    pb__span__init(span);
    span->start = start;
    span->rows = rows;
    span->content = (ProtobufCBinaryData){CONTENT_BYTES, (uint8_t *)d->contents[d->submit.n_spans]};
    d->contents[d->submit.n_spans][0] = d->sampling.seed;
    d->span_list[d->submit.n_spans++] = span;
}

void draft_read_out(struct draft *d, const struct runner_info *model, uint32_t n) {
    pb__readout__init(&d->readout);
    d->readout.rows = d->readout_rows;
    d->readout.n_rows = n;
    d->readout.from_head = !model->readout_rows;
    d->submit.readout = &d->readout;
    d->submit.bidirectional = model->bidirectional;
    d->submit.max_tokens = 0;
}

void draft_constrain(struct draft *d) {
    static struct buf packed;
    struct grammar_state states[3];
    struct grammar_edge edges[6];
    for (uint32_t i = 0; i < COUNT_OF(edges); i++) {
        uint32_t to = (i / 2 + 1 + i % 2) % 3;
        states[i / 2] = (struct grammar_state){.first_edge = i / 2 * 2, .n_edges = 2};
        edges[i] =
            (struct grammar_edge){EDGE_BYTES, .low = (uint8_t)('0' + to * THIRD),
                                  .high = (uint8_t)('0' + to * THIRD + THIRD - 1), .target = to};
    }
    if (!packed.len)
        grammar_pack(&(struct grammar){states, edges, COUNT_OF(states), .n_edges = COUNT_OF(edges)},
                     &packed);
    d->submit.grammar = (ProtobufCBinaryData){packed.len, (uint8_t *)packed.data};
}

uint64_t draft_allowed_after(uint32_t token) {
    return ~(((UINT64_C(1) << THIRD) - 1) << token / THIRD * THIRD);
}

const Pb__Vocabulary *draft_vocabulary(void) {
    static Pb__Vocabulary vocabulary = PB__VOCABULARY__INIT;
    static struct buf packed;
    uint8_t bytes[FAKE_POISON];
    struct token_text tokens[FAKE_POISON];
    for (uint32_t t = 0; t < FAKE_POISON; t++) {
        bytes[t] = (uint8_t)('0' + t);
        tokens[t] = (struct token_text){&bytes[t], 1, t};
    }
    if (!packed.len)
        vocabulary_pack(tokens, FAKE_POISON, &packed);
    vocabulary.tokens = (ProtobufCBinaryData){packed.len, (uint8_t *)packed.data};
    return &vocabulary;
}

uint32_t draft_row_value(const struct draft *d, uint32_t token) {
    size_t i = 0;
    while (token >= d->spans[i].start + d->spans[i].rows)
        i++;
    return (uint32_t)(rng_at(d->contents[i][0], token) % 256);
}

Pb__Rows draft_rows(struct draft *d, uint32_t span, uint32_t first_row, uint32_t n,
                    enum dtype type) {
    float values[FAKE_MAX_LEN * FAKE_HIDDEN];
    for (uint32_t i = 0; i < n * FAKE_HIDDEN; i++)
        values[i] = (float)draft_row_value(d, d->spans[span].start + first_row + i / FAKE_HIDDEN);
    Pb__Rows rows = PB__ROWS__INIT;
    rows.key = &d->key;
    rows.span = span;
    rows.first_row = first_row;
    rows.type = type == DTYPE_F32 ? PB__ROW_TYPE__ROW_F32 : PB__ROW_TYPE__ROW_BF16;
    rows.rows.len = dtype_size(type) * FAKE_HIDDEN * n;
    rows.rows.data = xmalloc(rows.rows.len);
    dtype_convert(rows.rows.data, type, values, DTYPE_F32, (size_t)n * FAKE_HIDDEN);
    return rows;
}
