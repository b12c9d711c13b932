/* Every kind of prompt first becomes "narrow" tokens, with one placeholder for each tile. Widening
 * those afterwards spares the tokenizer thousands of placeholders. */
#include "router/prompt/prompt.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/prompt/builder.h"

/* A chat that renders to more bytes than this cannot be expected to fit its token limit. */
#define RENDER_BYTES(max_tokens) MIN((size_t)(max_tokens)*64 + (1 << 20), (size_t)1 << 28)

struct plan {
    const struct prompt_builder *builder;
    const struct prompt_request *request;
    struct prompt *out;
    struct error *err;
    struct picture_settings settings;
    uint64_t picture_rows;
    struct token_list narrow;
};

/* Clients recognise this error by its first words. */
#define TOO_LONG "This model's maximum context length leaves room for %" PRIu32 " prompt tokens"

static enum status too_long(const struct plan *p) {
    return error_set(p->err, ST_INVALID, TOO_LONG ", and the prompt is longer",
                     p->request->max_tokens);
}

static enum status too_long_at_image(const struct plan *p, uint32_t index) {
    const struct prompt_picture *picture = &p->out->pictures[index];
    uint64_t rows = 0;
    for (uint32_t i = 0; i < picture->n_spans; i++)
        rows += p->out->spans[picture->first_span + i].rows;
    return error_set(p->err, ST_INVALID,
                     TOO_LONG ", and the prompt is longer: image %" PRIu32 " (%" PRIu32 "x%" PRIu32
                              ", %" PRIu64 " tokens in %" PRIu32 " tile%s) does not fit",
                     p->request->max_tokens, index + 1, picture->original.width,
                     picture->original.height, rows, picture->n_spans,
                     picture->n_spans == 1 ? "" : "s");
}

static enum status count_mismatch(const struct plan *p, size_t placeholders) {
    return error_set(p->err, ST_INVALID,
                     "the prompt has %zu image placeholder%s (%s), but the request has %" PRIu32
                     " image%s",
                     placeholders, placeholders == 1 ? "" : "s", p->builder->placeholder,
                     p->request->n_images, p->request->n_images == 1 ? "" : "s");
}

static enum status read_header(const struct plan *p, uint32_t index, struct image_header *header) {
    TRY(image_read_header(p->request->images[index], p->request->max_image_pixels, header, p->err));
    uint64_t most = p->builder->pictures->max_aspect;
    struct image_size size = header->size;
    if (most && MAX(size.width, size.height) > most * MIN(size.width, size.height))
        return error_set(p->err, ST_INVALID,
                         "the picture is %" PRIu32 "x%" PRIu32
                         "; this model takes an aspect ratio of at most %" PRIu64,
                         size.width, size.height, most);
    return ST_OK;
}

static enum status plan_picture(struct plan *p, uint32_t index, size_t *span_capacity) {
    const struct picture_settings *settings = &p->settings;
    struct prompt *out = p->out;
    struct image_header header;
    struct tiling tiling;
    struct picture_limits own =
        p->request->limits ? p->request->limits[index] : (struct picture_limits){0};
    if (read_header(p, index, &header) != ST_OK ||
        family_tile(p->builder->pictures, *settings, own, header.size, &tiling, p->err) != ST_OK)
        return error_prefix(p->err, "image %" PRIu32, index + 1);
    uint32_t tiles = tiling_count(&tiling);
    out->pictures[index] = (struct prompt_picture){.original = header.size,
                                                   .resized = tiling_canvas(&tiling),
                                                   .cut_bytes = tiling_cut_bytes(&tiling, &header),
                                                   .tiling = tiling,
                                                   .first_span = out->n_spans,
                                                   .n_spans = tiles};
    out->spans = xgrow(out->spans, span_capacity, out->n_spans + tiles, sizeof *out->spans);
    for (uint32_t i = 0; i < tiles; i++) {
        struct image_size tile = tiling_tile_size(&tiling, i);
        uint32_t patches = (tile.width / settings->patch) * (tile.height / settings->patch);
        uint32_t rows = patches / (settings->fold * settings->fold);
        out->spans[out->n_spans++] =
            (struct prompt_span){.rows = rows, .picture = index, .tile = tile, .patches = patches};
        p->picture_rows += rows;
    }
    return p->picture_rows > p->request->max_tokens ? too_long_at_image(p, index) : ST_OK;
}

static void copy_pictures(struct plan *p, const struct prompt *from) {
    p->out->pictures = xmemdup(from->pictures, from->n_pictures * sizeof *from->pictures);
    p->out->spans = xmemdup(from->spans, from->n_spans * sizeof *from->spans);
    p->out->n_spans = from->n_spans;
    for (uint32_t i = 0; i < from->n_spans; i++)
        p->picture_rows += from->spans[i].rows;
}

/* Fills in the pictures and the spans, but for where those start. */
static enum status plan_pictures(struct plan *p) {
    TRY(builder_apply_kwargs(p->builder, p->request->mm_processor_kwargs, &p->settings, p->err));
    if (p->request->n_images == 0)
        return ST_OK;
    if (!p->builder->pictures)
        return error_set(p->err, ST_INVALID, "this model takes text only, and no images");
    p->out->n_pictures = p->request->n_images;
    if (p->request->same_pictures) {
        copy_pictures(p, p->request->same_pictures);
        return ST_OK;
    }
    p->out->pictures = xcalloc(p->out->n_pictures, sizeof *p->out->pictures);
    size_t span_capacity = 0;
    for (uint32_t i = 0; i < p->out->n_pictures; i++)
        TRY(plan_picture(p, i, &span_capacity));
    return ST_OK;
}

static void spell_picture(const struct plan *p, uint32_t index, struct marked *out) {
    struct buf text = {0};
    struct spelling picture = {&p->settings, &p->out->pictures[index].tiling,
                               p->builder->placeholder, index};
    p->builder->pictures->spell(&picture, &text);
    marked_append(out, text.data, text.len, false);
    buf_free(&text);
}

static enum status encode(struct plan *p, const struct marked *text, bool add_special_tokens) {
    struct encode_options options = {text->marks.data, add_special_tokens,
                                     (size_t)p->request->max_tokens + 1};
    enum status status =
        tokenizer_encode(p->builder->tokenizer, text->text.len ? text->text.data : "",
                         text->text.len, options, &p->narrow, p->err);
    return status == ST_TOO_LARGE ? too_long(p) : status;
}

/* Pictures are spelled out before tokenizing, since their newlines may join the text's. */
static enum status encode_with_pictures(struct plan *p, const struct marked *text,
                                        bool add_special_tokens) {
    const char *placeholder = p->builder->placeholder;
    if (!placeholder)
        return encode(p, text, add_special_tokens);
    struct marked spelled = {0};
    size_t found = 0, from = 0;
    for (size_t at; (at = marked_find_token(text, from, placeholder)) < text->text.len; found++) {
        if (found < p->out->n_pictures) {
            marked_copy(&spelled, text, from, at);
            spell_picture(p, (uint32_t)found, &spelled);
        }
        from = at + strlen(placeholder);
    }
    marked_copy(&spelled, text, from, text->text.len);
    enum status status = found == p->out->n_pictures ? encode(p, &spelled, add_special_tokens)
                                                     : count_mismatch(p, found);
    marked_free(&spelled);
    return status;
}

static enum status narrow_from_text(struct plan *p) {
    const struct prompt_request *request = p->request;
    struct marked text = {0};
    enum status status = ST_OK;
    if (request->kind == PROMPT_CHAT)
        status = chat_render(&p->builder->chat, &request->chat, RENDER_BYTES(request->max_tokens),
                             &text, p->err);
    else if (request->text_len > RENDER_BYTES(request->max_tokens))
        status = too_long(p);
    else if (request->text_len > 0)
        marked_append(&text, request->text, request->text_len, false);
    if (status == ST_TOO_LARGE) {
        p->err->code = ST_INVALID;
        status = error_prefix(p->err, TOO_LONG ", and the chat template stopped at a limit",
                              request->max_tokens);
    }
    /* A chat's template writes its own BOS. */
    if (status == ST_OK)
        status = encode_with_pictures(p, &text,
                                      request->kind == PROMPT_TEXT && request->add_special_tokens);
    marked_free(&text);
    return status;
}

static bool is_placeholder(const struct plan *p, uint32_t token) {
    return p->builder->placeholder && token == (uint32_t)p->builder->model.placeholder_id;
}

static size_t count_placeholders(const struct plan *p, const uint32_t *tokens, size_t n) {
    size_t count = 0;
    for (size_t i = 0; i < n; i++)
        count += is_placeholder(p, tokens[i]);
    return count;
}

static void push_narrow(struct plan *p, uint32_t token) {
    struct token_list *list = &p->narrow;
    list->ids = xgrow(list->ids, &list->capacity, list->len + 1, sizeof *list->ids);
    list->ids[list->len++] = (int32_t)token;
}

/* From ids with one placeholder for each picture. */
static enum status narrow_from_short_ids(struct plan *p) {
    enum status status = ST_OK;
    uint32_t picture = 0;
    for (size_t i = 0; i < p->request->n_tokens && status == ST_OK; i++) {
        if (!is_placeholder(p, p->request->tokens[i])) {
            push_narrow(p, p->request->tokens[i]);
            continue;
        }
        struct marked spelled = {0};
        spell_picture(p, picture++, &spelled);
        status = encode(p, &spelled, false);
        marked_free(&spelled);
    }
    return status;
}

/* From ids with one placeholder for each row, as /tokenize gives them. */
static enum status narrow_from_wide_ids(struct plan *p) {
    const struct prompt_request *request = p->request;
    const struct prompt_span *span = p->out->spans;
    for (size_t i = 0; i < request->n_tokens; i++) {
        push_narrow(p, request->tokens[i]);
        if (!is_placeholder(p, request->tokens[i]))
            continue;
        if (count_placeholders(p, request->tokens + i, span->rows) != span->rows)
            return error_set(p->err, ST_INVALID,
                             "prompt[%zu] must start a run of %" PRIu32
                             " placeholders, for a tile of image %" PRIu32,
                             i, span->rows, span->picture + 1);
        i += span++->rows - 1;
    }
    return ST_OK;
}

static enum status narrow_from_ids(struct plan *p) {
    const struct prompt_request *request = p->request;
    if (request->n_tokens > request->max_tokens)
        return too_long(p);
    size_t found = count_placeholders(p, request->tokens, request->n_tokens);
    if (found == request->n_images)
        return narrow_from_short_ids(p);
    return found == p->picture_rows ? narrow_from_wide_ids(p) : count_mismatch(p, found);
}

static enum status widen(struct plan *p) {
    struct prompt *out = p->out;
    const uint32_t *narrow = (const uint32_t *)p->narrow.ids;
    size_t found = count_placeholders(p, narrow, p->narrow.len);
    if (found != out->n_spans)
        return count_mismatch(p, found - out->n_spans + out->n_pictures);
    uint64_t total = p->narrow.len - out->n_spans + p->picture_rows;
    out->tokens = xcalloc(MIN(total, p->request->max_tokens) + 1, sizeof *out->tokens);
    struct prompt_span *span = out->spans;
    for (size_t i = 0; i < p->narrow.len; i++) {
        if (narrow[i] >= p->builder->model.vocab_size)
            return error_set(p->err, ST_INVALID,
                             "the prompt has token %" PRIu32 ", outside the vocabulary of %" PRIu32,
                             narrow[i], p->builder->model.vocab_size);
        bool tile = span && is_placeholder(p, narrow[i]);
        uint32_t copies = tile ? span->rows : 1;
        if (copies > p->request->max_tokens - out->n_tokens)
            return tile ? too_long_at_image(p, span->picture) : too_long(p);
        if (tile)
            span++->start = out->n_tokens;
        while (copies-- > 0)
            out->tokens[out->n_tokens++] = narrow[i];
    }
    return ST_OK;
}

enum status prompt_plan(const struct prompt_builder *b, const struct prompt_request *request,
                        struct prompt *out, struct error *err) {
    *out = (struct prompt){0};
    struct plan p = {
        .builder = b, .request = request, .out = out, .err = err, .settings = b->settings};
    enum status status = plan_pictures(&p);
    if (status == ST_OK)
        status = request->kind == PROMPT_TOKENS ? narrow_from_ids(&p) : narrow_from_text(&p);
    if (status == ST_OK)
        status = widen(&p);
    if (status == ST_OK && out->n_pictures > 0 && b->pictures->place) {
        out->positions = xcalloc(out->n_tokens, 3 * sizeof *out->positions);
        b->pictures->place(&p.settings, out);
    }
    free(p.narrow.ids);
    if (status != ST_OK)
        prompt_free(out);
    return status;
}

void prompt_free(struct prompt *prompt) {
    free(prompt->tokens);
    free(prompt->positions);
    free(prompt->spans);
    free(prompt->pictures);
    *prompt = (struct prompt){0};
}
