/* POST /tokenize, /encode and /detokenize: what the model would read, with no answer. */
#include <stdlib.h>

#include "lib/base/macros.h"
#include "router/api/openai.h"
#include "router/output/json_out.h"

/* Clients tokenize to learn whether a prompt fits, so one that does not is still counted. */
enum { LONGEST_PROMPT = 1 << 20 };

static void write_token_strings(const struct request *r, struct buf *out) {
    buf_puts(out, ",\"token_strs\":[");
    for (uint32_t i = 0; i < r->prompt.n_tokens; i++) {
        size_t len;
        const char *bytes =
            tokenizer_bytes(r->service->model->tokenizer, (int32_t)r->prompt.tokens[i], &len);
        json_out_comma(out);
        json_out_bytes(out, bytes, len);
    }
    buf_putc(out, ']');
}

static void write_pictures(const struct prompt *prompt, struct buf *out) {
    uint32_t all_rows = 0;
    buf_puts(out, ",\"images\":[");
    for (uint32_t i = 0; i < prompt->n_pictures; i++) {
        const struct prompt_picture *p = &prompt->pictures[i];
        uint32_t rows = 0;
        for (uint32_t span = p->first_span; span < p->first_span + p->n_spans; span++)
            rows += prompt->spans[span].rows;
        all_rows += rows;
        json_out_comma(out);
        buf_printf(out,
                   "{\"original\":{\"width\":%u,\"height\":%u},"
                   "\"resized\":{\"width\":%u,\"height\":%u},\"tiles\":%u,\"rows\":%u,"
                   "\"grid\":{\"columns\":%u,\"rows\":%u},\"overview\":%s}",
                   p->original.width, p->original.height, p->resized.width, p->resized.height,
                   p->n_spans, rows, p->tiling.columns, p->tiling.rows,
                   p->tiling.thumbnail == THUMBNAIL_NONE ? "false" : "true");
    }
    buf_printf(out, "],\"tiles\":%u,\"image_rows\":%u", prompt->n_spans, all_rows);
}

static enum status read_input(struct request *r, const struct http_request *http, struct fields *f,
                              struct error *err) {
    TRY(request_read_json(r, http->body, http->body_len, f, err));
    bool is_chat = fields_get(f, "messages") != NULL;
    request_refuse_unsupported_input(f, is_chat ? FIELDS_CHAT : FIELDS_OPENAI);
    if (is_chat == (fields_get(f, "prompt") != NULL))
        fields_fail(f, "prompt", "or messages is required, and not both");
    if (is_chat)
        request_read_chat(r, f);
    else
        request_read_prompt(r, f);
    return err->code;
}

static enum status tokenize(struct request *r, const struct http_request *http, struct buf *out,
                            struct error *err) {
    struct fields f;
    TRY(read_input(r, http, &f, err));
    bool with_strings = fields_bool(&f, "return_token_strs", false);
    TRY(err->code);
    TRY(request_plan(r, MAX(r->max_model_len, LONGEST_PROMPT), err));

    buf_printf(out, "{\"count\":%u,\"max_model_len\":%u,\"tokens\":", r->prompt.n_tokens,
               r->max_model_len);
    json_out_ids(out, r->prompt.tokens, r->prompt.n_tokens);
    if (with_strings)
        write_token_strings(r, out);
    write_pictures(&r->prompt, out);
    buf_printf(out, ",\"last_position\":%d}\n", (int)request_next_position(r) - 1);
    return ST_OK;
}

static enum status encode(struct request *r, const struct http_request *http, struct buf *out,
                          struct error *err) {
    (void)out;
    struct fields f;
    TRY(read_input(r, http, &f, err));
    request_read_cache_fields(r, &f);
    TRY(err->code);
    return request_plan(r, r->max_model_len, err);
}

static enum status detokenize(struct request *r, const struct http_request *http, struct buf *out,
                              struct error *err) {
    struct fields f;
    TRY(request_read_json(r, http->body, http->body_len, &f, err));
    fields_require(&f, "tokens");
    const json_t *list = fields_array(&f, "tokens");
    uint32_t *ids = request_read_ids(r, &f, "tokens", list);
    struct answer *a = &r->answer;
    a->detokenizer.skip_special_tokens = fields_bool(&f, "skip_special_tokens", false);
    for (size_t i = 0; i < json_array_size(list) && err->code == ST_OK; i++)
        detokenizer_push(&a->detokenizer, (int32_t)ids[i], &a->text);
    free(ids);
    TRY(err->code);
    detokenizer_finish(&a->detokenizer, &a->text);
    buf_puts(out, "{\"prompt\":");
    json_out_bytes(out, a->text.data, a->text.len);
    buf_puts(out, "}\n");
    return ST_OK;
}

const struct dialect tokenize_dialect = {.read = tokenize, .write_error = openai_write_error};
const struct dialect detokenize_dialect = {.read = detokenize, .write_error = openai_write_error};
const struct dialect encode_dialect = {
    .read = encode, .write_error = openai_write_error, .encodes = true};
