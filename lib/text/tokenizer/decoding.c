/* The decoder's steps are applied to each token once, at load, so that decoding is a look-up. */
#include <ctype.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/text/tokenizer/parts.h"

static bool read_step(void *target, const char *type, const struct fields *f) {
    struct decoding *d = target;
    bool first = !d->byte_level && !d->pattern.len && !d->byte_fallback && !d->fused;
    if (strcmp(type, "ByteLevel") == 0 && first) {
        d->byte_level = d->fused = true;
    } else if (strcmp(type, "Replace") == 0 && first) {
        struct fields pattern = fields_child(f, "pattern");
        fields_require(&pattern, "String");
        d->pattern = span_of(fields_string(&pattern, "String", ""));
        d->content = span_of(fields_string(f, "content", ""));
    } else if (strcmp(type, "ByteFallback") == 0 && !d->fused) {
        d->byte_fallback = true;
    } else if (strcmp(type, "Fuse") == 0) {
        d->fused = true;
    } else if (strcmp(type, "Strip") == 0 && d->fused && !d->strip_space) {
        d->strip_space = fields_int(f, "start", 0, 1, 0);
        fields_int(f, "stop", 0, 0, 0);
        if (strcmp(fields_string(f, "content", ""), " ") != 0)
            fields_fail(f, "content", "of Strip is supported only as a space");
    } else {
        return false;
    }
    return true;
}

void decoding_load(struct decoding *d, const struct fields *root) {
    fields_require(root, "decoder");
    steps_read(root, "decoder", "decoders", read_step, d);
}

/* A spelling with any character outside the byte alphabet stands for itself. */
static void append_byte_level(struct buf *out, struct span spelling) {
    char *bytes = buf_reserve(out, spelling.len);
    size_t len = 0;
    for (size_t at = 0; at < spelling.len;) {
        int byte = byte_level_byte(span_next(spelling, &at));
        if (byte < 0) {
            buf_append(out, spelling.text, spelling.len);
            return;
        }
        bytes[len++] = (char)byte;
    }
    buf_commit(out, len);
}

static bool spells_byte(struct span s) {
    return s.len == 6 && span_starts_with(s, span_of("<0x")) && isxdigit((uint8_t)s.text[3]) &&
           isxdigit((uint8_t)s.text[4]) && s.text[5] == '>';
}

void decoding_add(struct tokenizer *tok, int32_t id, struct span spelling, bool special) {
    const struct decoding *d = &tok->decoding;
    size_t offset = tok->bytes.len;
    bool fallback = d->byte_fallback && spells_byte(spelling);
    if (fallback) {
        buf_putc(&tok->bytes, (char)strtol(spelling.text + 3, NULL, 16));
    } else if (d->byte_level) {
        append_byte_level(&tok->bytes, spelling);
    } else if (d->pattern.len) {
        struct marked replaced = {0};
        replace_all(spelling, d->pattern, d->content, &replaced);
        buf_append(&tok->bytes, replaced.text.data, replaced.text.len);
        marked_free(&replaced);
    } else {
        buf_append(&tok->bytes, spelling.text, spelling.len);
    }
    tok->tokens = xgrow(tok->tokens, &tok->capacity, (size_t)id + 1, sizeof *tok->tokens);
    while (tok->n_tokens <= (size_t)id)
        tok->tokens[tok->n_tokens++] = (struct token_info){0};
    tok->tokens[id] = (struct token_info){
        {(uint32_t)offset, (uint32_t)(tok->bytes.len - offset)}, special, fallback};
}

int32_t tokenizer_size(const struct tokenizer *tok) {
    return (int32_t)tok->n_tokens;
}

bool tokenizer_is_special(const struct tokenizer *tok, int32_t id) {
    return id >= 0 && id < tokenizer_size(tok) && tok->tokens[id].special;
}

const char *tokenizer_bytes(const struct tokenizer *tok, int32_t id, size_t *len) {
    struct extent bytes = {0};
    if (id >= 0 && id < tokenizer_size(tok))
        bytes = tok->tokens[id].bytes;
    *len = bytes.len;
    return tok->bytes.data + bytes.offset;
}
