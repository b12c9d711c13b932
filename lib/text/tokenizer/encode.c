/* Text is cut at added tokens, normalized, cut at the added tokens that match normalized text,
 * cut into words, and merged. Each stage hands its pieces on at once, so a limit stops them all. */
#include "lib/text/tokenizer/parts.h"

struct encoding {
    const struct tokenizer *tok;
    struct token_list *out;
    size_t limit;
    struct marked normalized[2];
    struct splitting splitting;
    struct bpe_scratch scratch;
};

typedef enum status stage(struct encoding *e, struct span text, bool first);

static enum status check_limit(const struct encoding *e) {
    return e->out->len <= e->limit ? ST_OK : ST_TOO_LARGE;
}

static enum status push_ids(struct encoding *e, const int32_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++)
        token_list_push(e->out, ids[i]);
    return check_limit(e);
}

static enum status take_word(void *context, struct span word) {
    struct encoding *e = context;
    TRY(bpe_encode(&e->tok->bpe, word, e->limit - e->out->len, &e->scratch, e->out));
    return check_limit(e);
}

static enum status cut_at_added(struct encoding *e, const struct added_set *set, struct span text,
                                bool first, stage *between) {
    struct added_match match = {0};
    size_t done = 0;
    for (; added_next(set, text, &match); done = match.end) {
        TRY(between(e, span_cut(text, done, match.begin), first && done == 0));
        TRY(push_ids(e, &match.id, 1));
    }
    return between(e, span_cut(text, done, text.len), first && done == 0);
}

static enum status cut_into_words(struct encoding *e, struct span text, bool first) {
    return splitter_run(&e->tok->splitter, text, first, &e->splitting);
}

static enum status normalize(struct encoding *e, struct span text, bool first) {
    text = normalizer_apply(&e->tok->normalizer, text, e->normalized);
    return cut_at_added(e, &e->tok->added_normalized, text, first, cut_into_words);
}

static enum status encode(struct encoding *e, struct span text, bool add_special_tokens) {
    const struct tokenizer *tok = e->tok;
    TRY(push_ids(e, tok->before.ids, add_special_tokens ? tok->before.len : 0));
    TRY(cut_at_added(e, &tok->added_raw, text, true, normalize));
    return push_ids(e, tok->after.ids, add_special_tokens ? tok->after.len : 0);
}

enum status tokenizer_encode(const struct tokenizer *tok, const char *text, size_t len,
                             struct encode_options options, struct token_list *out,
                             struct error *err) {
    size_t valid = utf8_valid_prefix(text, len);
    if (valid < len)
        return error_set(err, ST_INVALID, "the text is not UTF-8 at byte %zu", valid);
    struct encoding e = {.tok = tok, .out = out, .limit = options.limit ? options.limit : SIZE_MAX};
    e.splitting.take_word = take_word;
    e.splitting.context = &e;
    struct span whole = {.text = len ? text : "", .len = len, .marks = options.marks};
    enum status status = encode(&e, whole, options.add_special_tokens);
    marked_free(&e.normalized[0]);
    marked_free(&e.normalized[1]);
    splitting_free(&e.splitting);
    bpe_scratch_free(&e.scratch);
    if (status == ST_TOO_LARGE)
        return error_set(err, status, "the text is longer than %zu tokens", e.limit);
    if (status != ST_OK)
        return error_set(err, status, "there is not enough memory to tokenize %zu bytes", len);
    return ST_OK;
}
