#include <stdlib.h>

#include "lib/base/file.h"
#include "lib/base/mem.h"
#include "lib/text/tokenizer/parts.h"

/* Offsets into the vocabulary are 32 bits wide. */
#define MAX_FILE_BYTES ((size_t)1 << 30)

static void read_added_token(struct tokenizer *tok, const struct fields *f) {
    fields_require(f, "id");
    fields_require(f, "content");
    struct span spelling = span_of(fields_string(f, "content", ""));
    struct added_token token = {.id = (int32_t)fields_int(f, "id", 0, MAX_TOKEN_ID, 0),
                                .special = fields_bool(f, "special", false),
                                .single_word = fields_bool(f, "single_word", false),
                                .lstrip = fields_bool(f, "lstrip", false),
                                .rstrip = fields_bool(f, "rstrip", false)};
    bool normalized = fields_bool(f, "normalized", !token.special);
    if (f->err->code != ST_OK)
        return;
    json_object_set_new(tok->added_ids, spelling.text, json_integer(token.id));
    struct marked scratch[2] = {0};
    if (normalized)
        spelling = normalizer_apply(&tok->normalizer, spelling, scratch);
    decoding_add(tok, token.id, spelling, token.special);
    added_insert(normalized ? &tok->added_normalized : &tok->added_raw, spelling, token);
    marked_free(&scratch[0]);
    marked_free(&scratch[1]);
}

static void read_special_ids(const struct fields *processor, const char *name,
                             struct token_list *out) {
    struct fields all = fields_child(processor, "special_tokens");
    struct fields special = fields_child(&all, name);
    fields_require(&special, "ids");
    const json_t *ids = fields_array(&special, "ids");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        json_int_t value = json_is_integer(id) ? json_integer_value(id) : -1;
        if (value < 0 || value > MAX_TOKEN_ID)
            fields_fail(&special, "ids", "must hold token ids");
        token_list_push(out, (int32_t)value);
    }
}

static bool read_post_processor(void *target, const char *type, const struct fields *f) {
    if (strcmp(type, "TemplateProcessing") != 0)
        return strcmp(type, "ByteLevel") == 0; /* which only moves offsets */
    struct tokenizer *tok = target;
    struct token_list *side = &tok->before;
    const json_t *pieces = fields_array(f, "single");
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        struct fields piece = *f;
        piece.object = json_array_get(pieces, i);
        struct fields special = fields_child(&piece, "SpecialToken");
        if (special.object)
            read_special_ids(f, fields_string(&special, "id", ""), side);
        else
            side = &tok->after;
    }
    return true;
}

/* Gives jansson the file with null in place of the two tables, which are left for vocab_load. */
static enum status parse_settings(struct tokenizer *tok, struct scan file, struct scan *tokens,
                                  struct scan *merges, struct error *err) {
    struct scan model;
    bool found = scan_member(file, "model", &model) && scan_member(model, "vocab", tokens) &&
                 scan_member(model, "merges", merges);
    struct buf rest = {0};
    if (found) {
        const struct scan *first = tokens->at < merges->at ? tokens : merges;
        const struct scan *second = first == tokens ? merges : tokens;
        buf_printf(&rest, "%.*snull%.*snull", (int)(first->at - file.at), file.at,
                   (int)(second->at - first->end), first->end);
        file.at = second->end;
    } else {
        *tokens = *merges = (struct scan){file.end, file.end};
    }
    buf_append(&rest, file.at, (size_t)(file.end - file.at));
    json_error_t why;
    tok->settings = json_loadb(rest.data, rest.len, 0, &why);
    buf_free(&rest);
    return tok->settings ? ST_OK : error_set(err, ST_INVALID, "not JSON: %s", why.text);
}

static enum status load(struct tokenizer *tok, struct scan file, struct error *err) {
    struct scan tokens, merges;
    TRY(parse_settings(tok, file, &tokens, &merges, err));
    err->code = ST_OK;
    struct fields root = {.object = tok->settings, .err = err};
    fields_require(&root, "model");
    struct fields model = fields_child(&root, "model");
    const char *type = fields_string(&model, "type", "BPE");
    if (strcmp(type, "BPE") != 0)
        fields_fail(&model, "type", "'%s' is not supported", type);
    normalizer_load(&tok->normalizer, &root);
    splitter_load(&tok->splitter, &root);
    steps_read(&root, "post_processor", "processors", read_post_processor, tok);
    decoding_load(&tok->decoding, &root);
    TRY(err->code);

    TRY(vocab_load(&tok->bpe.vocab, tokens, merges, err));
    bpe_configure(&tok->bpe, &model, tok->splitter.byte_level);
    for (int32_t id = 0; (size_t)id < tok->bpe.vocab.n_ids; id++)
        decoding_add(tok, id, vocab_spelling(&tok->bpe.vocab, id), false);
    const json_t *added = fields_array(&root, "added_tokens");
    for (size_t i = 0; i < json_array_size(added); i++)
        read_added_token(tok, &(struct fields){json_array_get(added, i), err, "added_tokens[]."});
    return err->code;
}

struct tokenizer *tokenizer_parse(const char *json, size_t len, struct error *err) {
    if (len > MAX_FILE_BYTES) {
        error_set(err, ST_TOO_LARGE, "it is longer than %zu bytes", MAX_FILE_BYTES);
        return NULL;
    }
    struct tokenizer *tok = xcalloc(1, sizeof *tok);
    tok->added_ids = json_object();
    if (load(tok, (struct scan){json, json + len}, err) == ST_OK)
        return tok;
    tokenizer_free(tok);
    return NULL;
}

struct tokenizer *tokenizer_load(const char *dir, struct error *err) {
    char *path = xasprintf("%s/tokenizer.json", dir);
    struct buf json = {0};
    struct tokenizer *tok = NULL;
    if (file_read(path, &json, err) == ST_OK) {
        tok = tokenizer_parse(json.len ? json.data : "", json.len, err);
        if (!tok)
            error_prefix(err, "%s", path);
    }
    buf_free(&json);
    free(path);
    return tok;
}

void tokenizer_free(struct tokenizer *tok) {
    if (!tok)
        return;
    json_decref(tok->settings);
    json_decref(tok->added_ids);
    added_free(&tok->added_raw);
    added_free(&tok->added_normalized);
    splitter_free(&tok->splitter);
    vocab_free(&tok->bpe.vocab);
    free(tok->before.ids);
    free(tok->after.ids);
    free(tok->tokens);
    buf_free(&tok->bytes);
    free(tok);
}

int32_t tokenizer_find(const struct tokenizer *tok, const char *spelling) {
    const json_t *id = json_object_get(tok->added_ids, spelling);
    return id ? (int32_t)json_integer_value(id) : vocab_find(&tok->bpe.vocab, span_of(spelling));
}
