/* From a question's text to its branch. The head is tokenized once for all of them. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/api/decision/decision.h"

enum {
    MOST_COUNTED = 1 << 20,       /* a refusal gives a prompt's length, but not at any price */
    MOST_COUNTED_BYTES = 8 << 20, /* a word is merged whole, in many times its size */
    SHORTEST_PROMPT = 64,
};

const char *const question_types[] = {"choice", "noul", "score"};

static enum status check_total(const struct decision *d, uint64_t tokens) {
    int64_t limit = d->request->service->options->max_decision_tokens;
    if (tokens <= (uint64_t)limit)
        return ST_OK;
    return error_set(d->err, ST_TOO_LARGE,
                     "the %zu questions' prompts come to more than --max-decision-tokens (%" PRId64
                     "): ask fewer at a time",
                     pyjson_count(pyjson_get(pyjson_root(d->document), "questions")), limit);
}

enum status questions_open(struct decision *d, const struct value *object) {
    TRY(check_total(d, pyjson_count(object) * SHORTEST_PROMPT));
    d->n_questions = pyjson_count(object);
    d->questions = xcalloc(d->n_questions, sizeof *d->questions);
    d->asked = xcalloc(d->n_questions, sizeof *d->asked);
    for (size_t i = 0; i < d->n_questions; i++) {
        pyjson_write_string(&d->questions[i].entry, pyjson_key(object, i), PYJSON_COMPACT);
        buf_putc(&d->questions[i].entry, ':');
    }
    return ST_OK;
}

void questions_free(struct decision *d) {
    for (size_t i = 0; i < d->n_questions; i++) {
        struct question *q = &d->questions[i];
        buf_free(&q->keys);
        buf_free(&q->legend);
        buf_free(&q->tail);
        buf_free(&q->entry);
    }
    free(d->questions);
    free(d->asked);
    free(d->tokens.ids);
    prompt_free(&d->pictures);
}

void question_add_option(struct question *q, struct span key) {
    pyjson_write_string(&q->keys, key, PYJSON_COMPACT);
    buf_putc(&q->keys, '\0');
    q->n_options++;
}

uint32_t questions_limit(const struct decision_model *m, uint32_t max_model_len) {
    return MIN(m->max_tokens, max_model_len);
}

/* Appends to d->tokens, and gives their number or SIZE_MAX. */
static enum status tokenize(struct decision *d, const struct buf *text, size_t *count) {
    d->most_counted = text->len <= MOST_COUNTED_BYTES
                          ? MOST_COUNTED
                          : d->tokens.len + questions_limit(d->model, d->request->max_model_len);
    struct error why;
    enum status status =
        tokenizer_encode(d->model->tokenizer, text->data, text->len,
                         (struct encode_options){.limit = d->most_counted}, &d->tokens, &why);
    *count = status == ST_OK ? d->tokens.len : SIZE_MAX;
    if (status == ST_OK || status == ST_TOO_LARGE)
        return ST_OK;
    *d->err = why;
    return status;
}

/* Makes the request's prompt. Without pictures, a placeholder is a token like any other. */
static enum status plan(struct decision *d, const uint32_t *tokens, size_t count) {
    struct request *r = d->request;
    if (r->n_images == 0) {
        r->prompt = (struct prompt){.tokens = xmemdup(tokens, count * sizeof *tokens),
                                    .n_tokens = (uint32_t)count};
        return ST_OK;
    }
    r->input =
        (struct prompt_request){.kind = PROMPT_TOKENS,
                                .tokens = tokens,
                                .n_tokens = count,
                                .mm_processor_kwargs = d->model->picture_sizes,
                                .same_pictures = d->pictures.n_pictures ? &d->pictures : NULL};
    enum status status = request_plan(r, INT32_MAX, d->err);
    r->input = (struct prompt_request){0};
    return status;
}

static enum status plan_pictures(struct decision *d) {
    struct request *r = d->request;
    uint32_t *placeholders = xcalloc(r->n_images, sizeof *placeholders);
    for (uint32_t i = 0; i < r->n_images; i++)
        placeholders[i] = (uint32_t)r->service->model->placeholder_id;
    enum status status = plan(d, placeholders, r->n_images);
    d->pictures = r->prompt;
    r->prompt = (struct prompt){0};
    free(placeholders);
    return status;
}

enum status questions_begin(struct decision *d) {
    if (d->request->n_images)
        TRY(plan_pictures(d));
    return tokenize(d, &d->head, &d->head_tokens);
}

/* Every branch points at the one mark, which is final once the last has been asked. The last token
 * is never shared, since the logits come from it. */
static void mark_shared_start(struct decision *d, struct branch *b) {
    const struct prompt *first = &d->request->branches[0].prompt;
    uint32_t most =
        MIN(b->prompt.n_tokens - 1, &b->prompt == first ? UINT32_MAX : d->shared_tokens);
    uint32_t same = 0;
    while (same < most && b->prompt.tokens[same] == first->tokens[same])
        same++;
    d->shared_tokens = same;
    b->settings.marks = &d->shared_tokens;
    b->settings.n_marks = 1;
}

static void add_branch(struct decision *d, struct question *q) {
    const struct decision_model *m = d->model;
    d->asked[d->request->n_branches] = q;
    struct branch *b = request_branch_off(d->request);
    pb__readout__init(&q->readout);
    q->readout.rows = (uint32_t *)m->rows;
    q->readout.n_rows = q->n_options;
    q->readout.from_head = m->from_head;
    b->settings.readout = &q->readout;
    b->settings.bidirectional = m->bidirectional;
    if (!m->bidirectional && d->n_questions > 1)
        mark_shared_start(d, b);
    /* It has nothing to gain from any one worker. */
    if (m->bidirectional && d->n_questions == 1)
        b->settings.conversation = 0;
}

enum status question_ask(struct decision *d, struct question *q, struct prompt_length *length) {
    size_t count = d->tokens.len = d->head_tokens;
    if (count != SIZE_MAX)
        TRY(tokenize(d, &q->tail, &count));
    buf_free(&q->tail);
    bool counted = count != SIZE_MAX;
    size_t total = counted ? count - d->request->n_images + d->pictures.n_tokens : d->most_counted;
    length->fits = counted && total <= questions_limit(d->model, d->request->max_model_len);
    snprintf(length->words, sizeof length->words, "%s%zu", counted ? "" : "more than ", total);
    if (!length->fits)
        return ST_OK;
    d->input_tokens += total;
    TRY(check_total(d, d->input_tokens));
    TRY(plan(d, (const uint32_t *)d->tokens.ids, count));
    add_branch(d, q);
    return ST_OK;
}
