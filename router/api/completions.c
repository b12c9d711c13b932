/* POST /v1/completions */
#include <string.h>

#include "router/api/openai.h"
#include "router/output/json_out.h"

enum { DEFAULT_MAX_TOKENS = 16 };

static enum status read_completion(struct request *r, const struct http_request *http,
                                   struct buf *whole, struct error *err) {
    (void)whole;
    struct fields f;
    TRY(request_read_json(r, http->body, http->body_len, &f, err));
    r->settings.max_tokens = DEFAULT_MAX_TOKENS;
    request_refuse_unsupported(r, &f, FIELDS_OPENAI);
    openai_read_options(r, &f);
    constraint_read(&f, &r->constraint);
    r->settings.logprobs = fields_get(&f, "logprobs") != NULL;
    r->settings.top_logprobs = (uint32_t)fields_int(&f, "logprobs", 0, OPENAI_MAX_TOP_LOGPROBS, 0);
    request_read_prompt(r, &f);
    TRY(err->code);
    TRY(request_plan_generation(r, err));
    return request_shape_text(r, err);
}

static void write_text(struct reply *reply) {
    const struct answer *a = &reply->branch->answer;
    buf_puts(reply->out, "\"text\":");
    json_out_bytes(reply->out, a->text.data, a->n_ready);
}

/* Returns the token's length in characters. */
static size_t write_token(const struct answer *a, int32_t token, struct buf *out) {
    size_t len;
    const char *bytes = tokenizer_bytes(a->detokenizer.tokenizer, token, &len);
    return json_out_bytes(out, bytes, len);
}

/* The alternatives and the token itself, by their text. Parts of characters all read U+FFFD, and
 * only the likeliest of them is kept, since a key may appear once. */
static void write_alternatives(const struct answer *a, const struct pick *picks, struct buf *out) {
    struct buf keys = {0}, key = {0};
    buf_putc(&keys, '\n');
    buf_putc(out, '{');
    for (uint32_t k = 1; k <= a->top_logprobs + 1; k++) {
        const struct pick *pick = &picks[k % (a->top_logprobs + 1)];
        key.len = 0;
        buf_putc(&key, '\n');
        write_token(a, pick->token, &key);
        if (pick->token < 0 || strstr(keys.data, key.data))
            continue;
        buf_puts(&keys, key.data);
        json_out_comma(out);
        buf_printf(out, "%s:", key.data + 1);
        json_out_logprob(out, pick->logprob);
    }
    buf_putc(out, '}');
    buf_free(&keys);
    buf_free(&key);
}

static void write_logprobs(struct reply *reply) {
    const struct answer *a = &reply->branch->answer;
    struct buf *out = reply->out, offsets = {0};
    buf_puts(out, "{\"tokens\":[");
    for (uint32_t i = 0; i < a->n_new; i++) {
        buf_printf(&offsets, i ? ",%zu" : "%zu", reply->branch->text_offset);
        json_out_comma(out);
        reply->branch->text_offset += write_token(a, answer_picks(a, i)->token, out);
    }
    buf_puts(out, "],\"text_offset\":[");
    buf_append(out, offsets.data, offsets.len);
    buf_free(&offsets);
    buf_puts(out, "],\"token_logprobs\":[");
    for (uint32_t i = 0; i < a->n_new; i++) {
        json_out_comma(out);
        json_out_logprob(out, answer_picks(a, i)->logprob);
    }
    buf_puts(out, "],\"top_logprobs\":[");
    for (uint32_t i = 0; i < a->n_new; i++) {
        json_out_comma(out);
        write_alternatives(a, answer_picks(a, i), out);
    }
    buf_puts(out, "]}");
}

static void write_completion(struct reply *reply) {
    static const struct openai_shape shape = {.id_prefix = "cmpl-",
                                              .object = "text_completion",
                                              .chunk_object = "text_completion",
                                              .prompt_ids_in_choice = true,
                                              .write_text = write_text,
                                              .write_logprobs = write_logprobs};
    openai_write(reply, &shape);
}

const struct dialect completions_dialect = {.read = read_completion,
                                            .write_error = openai_write_error,
                                            .write = write_completion,
                                            .stream_type = "text/event-stream"};
