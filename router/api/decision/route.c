/* POST /v1/systemone and its listing, whatever the contract. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "router/api/api.h"
#include "router/api/decision/decision.h"
#include "router/output/json_out.h"

enum status decision_refuse(struct decision *d, const char *fmt, ...) {
    char text[sizeof d->err->text];
    va_list args;
    va_start(args, fmt);
    vsnprintf(text, sizeof text, fmt, args);
    va_end(args);
    buf_puts(&d->why, text);
    return ST_INVALID;
}

enum status decision_parse(struct decision *d, struct span body, bool strict) {
    struct json_limits limits = request_json_limits(d->request);
    struct pyjson_rules rules = {
        {limits.depth, "--max-json-depth"}, {limits.values, "--max-json-values"}, strict};
    d->document = pyjson_parse(body.text, body.len, &rules, d->err);
    return d->document ? ST_OK : d->err->code;
}

static void free_decision(void *state) {
    struct decision *d = state;
    questions_free(d);
    buf_free(&d->why);
    free(d);
}

static enum status read_request(struct request *r, const struct http_request *http,
                                struct buf *whole, struct error *err) {
    (void)whole;
    if (!r->service->decision)
        return error_set(err, ST_NOT_FOUND,
                         "no decision model is served here: that takes a d3 checkpoint, or an "
                         "adapter of Cua-S1 (see --lora and --decision-contract)");
    struct decision *d = xmalloc(sizeof *d);
    *d = (struct decision){.model = r->service->decision, .request = r, .err = err};
    r->state = d;
    r->free_state = free_decision;
    r->explain_picture = pictures_explain;
    enum status status =
        d->model->contract->read(d, (struct span){.text = http->body, .len = http->body_len});
    pyjson_free(d->document);
    d->document = NULL;
    buf_free(&d->head);

    /* Upstream decodes each picture as it reads it, so damage comes before any later fault. Here
     * that is left to the cutting, unless there will be none. */
    if ((status != ST_OK || r->n_branches == 0) &&
        pictures_check(r, d->n_sound_pictures, err) != ST_OK) {
        buf_free(&d->why);
        return err->code;
    }
    return d->why.len ? error_set(err, status, "%s", d->why.data) : status;
}

static void take_logits(struct request *r, uint32_t branch, const Pb__Output *output,
                        struct error *err) {
    struct decision *d = r->state;
    struct question *q = d->asked[branch];
    if (answer_with_logits(q, d->model, output->logits))
        return;
    if (d->model->contract->failure)
        error_set(err, ST_INTERNAL, "%s", d->model->contract->failure);
    else
        answer_with_error(q, "invalid_model_output",
                          "option probabilities must be finite and non-negative");
}

static void write_reply(struct reply *reply) {
    const struct decision *d = reply->request->state;
    buf_puts(reply->out, "{\"model\":");
    json_out_string(reply->out, d->model->identity);
    buf_puts(reply->out, ",\"answers\":{");
    for (const struct question *q = d->questions; q < d->questions + d->n_questions; q++) {
        json_out_comma(reply->out);
        buf_append(reply->out, q->entry.data, q->entry.len);
    }
    buf_printf(reply->out, "},\"usage\":{\"input_tokens\":%" PRIu64 ",\"output_tokens\":0}}",
               d->input_tokens);
}

static void write_error(struct reply *reply, const struct error *err) {
    const struct decision *d = reply->request ? reply->request->state : NULL;
    buf_puts(reply->out, "{\"detail\":");
    if (d && d->why.len && d->why_is_json)
        buf_append(reply->out, d->why.data, d->why.len);
    else
        json_out_string(reply->out, d && d->why.len ? d->why.data : err->text);
    buf_putc(reply->out, '}');
}

static int error_status(const struct request *r, const struct error *err) {
    const struct decision *d = r->state;
    return err->code == ST_INVALID && d && !d->malformed ? 422 : dialect_http_status(err->code);
}

const struct dialect decision_dialect = {.read = read_request,
                                         .write_error = write_error,
                                         .error_status = error_status,
                                         .take = take_logits,
                                         .write = write_reply};

static void describe(const struct decision_model *m, uint32_t max_model_len, struct buf *out) {
    buf_puts(out, "{\"id\":");
    json_out_string(out, m->name);
    buf_printf(out,
               ",\"object\":\"model\",\"api\":\"systemone\",\"max_input_tokens\":%u,"
               "\"modalities\":[%s",
               questions_limit(m, max_model_len), m->contract->reads_state ? "\"text\"" : "");
    if (m->picture_sizes) {
        json_out_comma(out);
        buf_printf(out, "\"image\"],\"image_max_pixels\":%u", m->max_pixels);
    } else {
        buf_puts(out, "],\"image_max_pixels\":null");
    }
    buf_printf(out, ",\"contract\":\"%s\"}", m->contract->name);
}

int decision_list(struct api *api, struct buf *out) {
    buf_puts(out, "{\"object\":\"list\",\"data\":[");
    if (api->service.decision)
        describe(api->service.decision, status_max_model_len(api), out);
    buf_puts(out, "]}");
    return 200;
}
