/* POST /v1/chat/completions */
#include <inttypes.h>

#include "lib/base/rng.h"
#include "router/api/openai.h"
#include "router/output/json_out.h"

static enum status read_chat(struct request *r, const struct http_request *http, struct buf *whole,
                             struct error *err) {
    (void)whole;
    struct fields f;
    TRY(request_read_json(r, http->body, http->body_len, &f, err));
    request_refuse_unsupported(r, &f, FIELDS_CHAT);
    openai_read_options(r, &f);
    r->settings.logprobs = fields_bool(&f, "logprobs", false);
    r->settings.top_logprobs =
        (uint32_t)fields_int(&f, "top_logprobs", 0, OPENAI_MAX_TOP_LOGPROBS, 0);
    if (r->settings.top_logprobs && !r->settings.logprobs)
        fields_fail(&f, "top_logprobs", "needs logprobs to be true");
    request_read_chat(r, &f);
    TRY(err->code);
    TRY(request_plan_generation(r, err));
    return request_shape_message(r, err);
}

static void write_string(struct buf *out, const char *key, const struct buf *text) {
    json_out_comma(out);
    buf_printf(out, "\"%s\":", key);
    json_out_bytes(out, text->data, text->len);
}

/* Only a call's first piece has its id and name. */
static void write_call(struct reply *reply, uint32_t index) {
    const struct request *r = reply->request;
    const struct message *m = &reply->branch->answer.message;
    struct buf *out = reply->out;
    json_out_comma(out);
    buf_putc(out, '{');
    if (r->stream)
        buf_printf(out, "\"index\":%u,", index);
    bool is_new = index >= m->n_sent_calls;
    if (is_new)
        buf_printf(out, "\"id\":\"call_%016" PRIx64 "\",\"type\":\"function\",",
                   rng_at(r->call_name + (uint64_t)(reply->branch - r->branches), index));
    buf_puts(out, is_new ? "\"function\":{\"name\":" : "\"function\":{");
    if (is_new)
        json_out_string(out, m->calls[index].name);
    write_string(out, "arguments", &m->calls[index].arguments);
    buf_puts(out, "}}");
}

static void write_calls(struct reply *reply) {
    const struct message *m = &reply->branch->answer.message;
    uint32_t first = m->n_sent_calls;
    first -= first > 0 && m->calls[first - 1].arguments.len > 0;
    if (first == m->n_calls)
        return;
    json_out_comma(reply->out);
    buf_puts(reply->out, "\"tool_calls\":[");
    for (uint32_t i = first; i < m->n_calls; i++)
        write_call(reply, i);
    buf_putc(reply->out, ']');
}

static void write_opening(struct reply *reply) {
    buf_printf(reply->out, "\"delta\":{\"role\":\"assistant\",\"content\":%s}",
               reply->request->tools ? "null" : "\"\"");
}

/* Content is null only beside calls, so a stream that may have some holds back an empty one. */
static void write_text(struct reply *reply) {
    const struct request *r = reply->request;
    const struct answer *a = &reply->branch->answer;
    const struct message *m = &a->message;
    struct buf *out = reply->out;
    buf_puts(out, r->stream ? "\"delta\":{" : "\"message\":{");
    if (!reply->branch->begun)
        buf_puts(out, "\"role\":\"assistant\"");
    if (m->content.len ||
        (a->finish ? !m->n_calls : !r->tools && (!m->reasoned || !reply->branch->begun)))
        write_string(out, "content", &m->content);
    else if (!reply->branch->begun)
        buf_puts(out, ",\"content\":null");
    if (m->reasoning.len && !r->hide_reasoning) {
        write_string(out, "reasoning", &m->reasoning);
        write_string(out, "reasoning_content", &m->reasoning);
    }
    write_calls(reply);
    buf_putc(out, '}');
}

/* Leaves the object open. */
static void write_pick(struct reply *reply, const struct pick *pick) {
    struct buf *out = reply->out;
    size_t len;
    const char *bytes =
        tokenizer_bytes(reply->request->service->model->tokenizer, pick->token, &len);
    json_out_comma(out);
    buf_puts(out, "{\"token\":");
    json_out_bytes(out, bytes, len);
    buf_puts(out, ",\"logprob\":");
    json_out_logprob(out, pick->logprob);
    buf_puts(out, ",\"bytes\":[");
    for (size_t i = 0; i < len; i++)
        buf_printf(out, i ? ",%d" : "%d", (unsigned char)bytes[i]);
    buf_putc(out, ']');
}

static void write_logprobs(struct reply *reply) {
    const struct answer *a = &reply->branch->answer;
    buf_puts(reply->out, "{\"content\":[");
    for (uint32_t i = 0; i < a->n_new; i++) {
        const struct pick *picks = answer_picks(a, i);
        write_pick(reply, picks);
        buf_puts(reply->out, ",\"top_logprobs\":[");
        for (uint32_t k = 1; k <= a->top_logprobs && picks[k].token >= 0; k++) {
            write_pick(reply, &picks[k]);
            buf_putc(reply->out, '}');
        }
        buf_puts(reply->out, "]}");
    }
    buf_puts(reply->out, "]}");
}

static void write_chat(struct reply *reply) {
    static const struct openai_shape shape = {.id_prefix = "chatcmpl-",
                                              .object = "chat.completion",
                                              .chunk_object = "chat.completion.chunk",
                                              .write_opening = write_opening,
                                              .write_text = write_text,
                                              .write_logprobs = write_logprobs};
    openai_write(reply, &shape);
}

const struct dialect chat_dialect = {.read = read_chat,
                                     .write_error = openai_write_error,
                                     .write = write_chat,
                                     .stream_type = "text/event-stream"};
