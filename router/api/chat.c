/* POST /v1/chat/completions */
#include "router/api/openai.h"
#include "router/output/json_out.h"

static enum status read_chat(struct request *r, const struct http_request *http, struct buf *whole,
                             struct error *err) {
    (void)whole;
    struct fields f;
    TRY(request_read_json(r, http->body, http->body_len, &f, err));
    openai_read_options(r, &f);
    r->settings.logprobs = fields_bool(&f, "logprobs", false);
    r->settings.top_logprobs =
        (uint32_t)fields_int(&f, "top_logprobs", 0, OPENAI_MAX_TOP_LOGPROBS, 0);
    if (r->settings.top_logprobs && !r->settings.logprobs)
        fields_fail(&f, "top_logprobs", "needs logprobs to be true");
    request_read_chat(r, &f);
    TRY(err->code);
    return request_plan_generation(r, err);
}

static void write_text(struct reply *reply) {
    const struct request *r = reply->request;
    buf_puts(reply->out, r->stream ? "\"delta\":{" : "\"message\":{");
    buf_puts(reply->out,
             reply->branch->begun ? "\"content\":" : "\"role\":\"assistant\",\"content\":");
    json_out_bytes(reply->out, reply->branch->answer.text.data, reply->branch->answer.n_ready);
    buf_putc(reply->out, '}');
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
                                              .write_text = write_text,
                                              .write_logprobs = write_logprobs};
    openai_write(reply, &shape);
}

const struct dialect chat_dialect = {.read = read_chat,
                                     .write_error = openai_write_error,
                                     .write = write_chat,
                                     .stream_type = "text/event-stream"};
