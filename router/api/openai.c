#include "router/api/openai.h"

#include <inttypes.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/output/json_out.h"

/* Other servers' names stand only for the default, so they shrink to fit and yield to OpenAI's. */
static void read_max_tokens(struct request *r, const struct fields *f) {
    static const char *const others[] = {"max_new_tokens", "max_output_tokens"};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        double limit = json_number_value(fields_get(f, others[i]));
        if (limit >= 1)
            r->settings.max_tokens = (uint32_t)MIN(limit, INT32_MAX);
    }
    request_read_max_tokens(r, f, "max_tokens");
    request_read_max_tokens(r, f, "max_completion_tokens");
}

void openai_read_options(struct request *r, const struct fields *f) {
    request_read_settings(r, f);
    read_max_tokens(r, f);
    r->n_choices = (uint32_t)fields_int(f, "n", 1, OPENAI_MAX_CHOICES, 1);
    struct fields options = fields_child(f, "stream_options");
    r->stream = fields_bool(f, "stream", false);
    r->stream_usage = fields_bool(&options, "include_usage", false);
    r->continuous_usage = fields_bool(&options, "continuous_usage_stats", false);
    r->return_token_ids = fields_bool(f, "return_token_ids", false);
}

/* Leaves the object and its list of choices open. */
static void write_head(struct reply *reply, const struct openai_shape *shape) {
    const struct request *r = reply->request;
    struct buf *out = reply->out;
    char id[16 + REQUEST_ID_BYTES];
    stpcpy(stpcpy(id, shape->id_prefix), r->id);
    buf_puts(out, r->stream ? "data: {\"id\":" : "{\"id\":");
    json_out_string(out, id);
    buf_printf(out, ",\"object\":\"%s\",\"created\":%" PRId64 ",\"model\":",
               r->stream ? shape->chunk_object : shape->object, reply->created);
    json_out_string(out, r->service->name);
    buf_puts(out, ",\"choices\":[");
}

static void write_usage(struct reply *reply) {
    struct usage u = request_usage(reply->request);
    buf_printf(reply->out,
               ",\"usage\":{\"prompt_tokens\":%u,\"completion_tokens\":%u,\"total_tokens\":%u,"
               "\"prompt_tokens_details\":{\"cached_tokens\":%u",
               u.prompt_tokens, u.output_tokens, u.prompt_tokens + u.output_tokens,
               u.cached_tokens);
    if (reply->request->n_images)
        buf_printf(reply->out, ",\"cached_tiles\":%u", u.cached_tiles);
    buf_putc(reply->out, '}');
    if (reply->request->answer.message.rules.format &&
        request_format(reply->request)->reasoning_switch)
        buf_printf(reply->out, ",\"completion_tokens_details\":{\"reasoning_tokens\":%u}",
                   u.reasoning_tokens);
    buf_putc(reply->out, '}');
}

static void write_prompt_ids(struct reply *reply, bool written) {
    const struct request *r = reply->request;
    if (!r->return_token_ids || written)
        return;
    buf_puts(reply->out, ",\"prompt_token_ids\":");
    json_out_ids(reply->out, r->prompt.tokens, r->prompt.n_tokens);
}

static void write_token_ids(struct buf *out, const struct answer *a) {
    buf_puts(out, ",\"token_ids\":[");
    for (uint32_t i = 0; i < a->n_new; i++)
        buf_printf(out, i ? ",%d" : "%d", answer_picks(a, i)->token);
    buf_putc(out, ']');
}

static const char *finish_reason(const struct answer *a) {
    if (a->finish != FINISH_STOP)
        return a->finish ? "length" : NULL;
    return a->message.n_calls && !a->message.broken ? "tool_calls" : "stop";
}

/* vLLM's stop_reason is the client's stop string or stop token that ended the answer. */
static void write_finish(struct buf *out, const struct request *r, const struct answer *a) {
    buf_puts(out, ",\"finish_reason\":");
    json_out_string(out, finish_reason(a));
    if (!a->finish)
        return;
    buf_puts(out, ",\"stop_reason\":");
    if (a->stop_string)
        json_out_bytes(out, a->stop_string->text, a->stop_string->len);
    else if (a->by_stop_token && !request_is_models_own_stop(r, (uint32_t)a->last_token))
        buf_printf(out, "%d", a->last_token);
    else
        buf_puts(out, "null");
}

static void write_choice(struct reply *reply, const struct openai_shape *shape) {
    const struct request *r = reply->request;
    json_out_comma(reply->out);
    buf_printf(reply->out, "{\"index\":%td,", reply->branch - r->branches);
    shape->write_text(reply);
    buf_puts(reply->out, ",\"logprobs\":");
    if (r->settings.logprobs)
        shape->write_logprobs(reply);
    else
        buf_puts(reply->out, "null");
    write_finish(reply->out, r, &reply->branch->answer);
    if (r->return_token_ids)
        write_token_ids(reply->out, &reply->branch->answer);
    if (shape->prompt_ids_in_choice)
        write_prompt_ids(reply, reply->branch->begun);
    buf_putc(reply->out, '}');
}

/* Clients file choices in the order that they first appear, so all appear with the first token. */
static void open_choices(struct reply *reply, const struct openai_shape *shape) {
    const struct request *r = reply->request;
    for (uint32_t i = 0; i < r->n_branches; i++) {
        write_head(reply, shape);
        buf_printf(reply->out, "{\"index\":%u,", i);
        shape->write_opening(reply);
        buf_puts(reply->out, ",\"logprobs\":null,\"finish_reason\":null}]");
        write_prompt_ids(reply, reply->begun);
        if (r->continuous_usage)
            write_usage(reply);
        buf_puts(reply->out, "}\n\n");
        reply->begun = r->branches[i].begun = true;
    }
}

void openai_write(struct reply *reply, const struct openai_shape *shape) {
    const struct request *r = reply->request;
    if (r->stream && r->n_branches > 1 && !reply->begun && shape->write_opening)
        open_choices(reply, shape);
    write_head(reply, shape);
    if (r->stream)
        write_choice(reply, shape);
    for (uint32_t i = 0; !r->stream && i < r->n_branches; i++) {
        reply->branch = &r->branches[i];
        write_choice(reply, shape);
    }
    buf_putc(reply->out, ']');
    write_prompt_ids(reply, reply->begun);
    if (!r->stream || r->continuous_usage)
        write_usage(reply);
    buf_puts(reply->out, r->stream ? "}\n\n" : "}\n");
    if (!reply->last)
        return;
    if (r->stream_usage) {
        write_head(reply, shape);
        buf_putc(reply->out, ']');
        write_usage(reply);
        buf_puts(reply->out, "}\n\n");
    }
    buf_puts(reply->out, "data: [DONE]\n\n");
}

void openai_write_error_object(struct buf *out, int status, const char *message) {
    const char *type = status == 401   ? "authentication_error"
                       : status == 429 ? "rate_limit_error"
                       : status < 500  ? "invalid_request_error"
                                       : "server_error";
    buf_puts(out, "{\"error\":{\"message\":");
    json_out_string(out, message);
    buf_printf(out, ",\"type\":\"%s\",\"param\":null,\"code\":%d}}\n", type, status);
}

void openai_write_error(struct reply *reply, const struct error *err) {
    if (reply->begun)
        buf_puts(reply->out, "data: ");
    openai_write_error_object(reply->out, dialect_http_status(err->code), err->text);
    if (reply->begun)
        buf_puts(reply->out, "\ndata: [DONE]\n\n");
}
