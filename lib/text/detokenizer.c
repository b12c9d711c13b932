#include "lib/text/detokenizer.h"

#include "lib/text/tokenizer/parts.h"

static void emit(struct detokenizer *d, const char *text, size_t len, struct buf *out) {
    size_t skip = !d->mid_text && d->tokenizer->decoding.strip_space && *text == ' ';
    buf_append(out, text + skip, len - skip);
    d->mid_text = true;
}

/* Byte-level decoding replaces the start of a character once; byte fallback, once for each byte. */
static void replace_held(struct detokenizer *d, struct buf *out) {
    int count = d->tokenizer->decoding.byte_fallback ? d->n_held : d->n_held > 0;
    for (; count > 0; count--)
        emit(d, "\uFFFD", 3, out);
    d->n_held = 0;
}

static void push_byte(struct detokenizer *d, char byte, struct buf *out) {
    d->held[d->n_held++] = byte;
    uint32_t c;
    int len = d->broken_run ? -1 : utf8_decode(d->held, d->n_held, &c);
    if (len > 0) {
        emit(d, d->held, (size_t)len, out);
        d->n_held = 0;
    } else if (len < 0) {
        d->broken_run = d->tokenizer->decoding.byte_fallback;
        bool may_start_another = !d->broken_run && d->n_held > 1;
        replace_held(d, out);
        if (may_start_another)
            push_byte(d, byte, out);
    }
}

void detokenizer_push(struct detokenizer *d, int32_t id, struct buf *out) {
    const struct tokenizer *tok = d->tokenizer;
    size_t len;
    const char *bytes = tokenizer_bytes(tok, id, &len);
    if (len == 0 || (d->skip_special_tokens && tok->tokens[id].special))
        return;
    if (tok->decoding.byte_fallback && !tok->tokens[id].fallback)
        detokenizer_finish(d, out);
    for (size_t i = 0; i < len; i++)
        push_byte(d, bytes[i], out);
}

void detokenizer_finish(struct detokenizer *d, struct buf *out) {
    replace_held(d, out);
    d->broken_run = false;
}
