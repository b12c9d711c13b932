/* A tokenizer.json, a NUL and a text. With no file, the text goes through a byte-level tokenizer,
 * which must give it back whole. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "lib/text/detokenizer.h"
#include "tests/fuzz/fuzz.h"

FUZZ_AS_JSON

static bool round_trip(const struct tokenizer *tok, const char *text, size_t len, bool special,
                       struct buf *back) {
    struct token_list tokens = {0};
    struct encode_options options = {.add_special_tokens = special, .limit = 1 << 16};
    struct error err = {0};
    bool encoded = tokenizer_encode(tok, text, len, options, &tokens, &err) == ST_OK;
    struct detokenizer d = {.tokenizer = tok};
    for (size_t i = 0; encoded && i < tokens.len; i++) {
        /* A post-processor may name any id, as in the `tokenizers` library. */
        REQUIRE(tokens.ids[i] >= 0 && (special || tokens.ids[i] < tokenizer_size(tok)));
        detokenizer_push(&d, tokens.ids[i], back);
    }
    detokenizer_finish(&d, back);
    REQUIRE(fuzz_is_utf8(back->data, back->len));
    if (!encoded)
        fuzz_require_refusal(&err);
    free(tokens.ids);
    return encoded;
}

static void try_text(const char *text, size_t len) {
    static struct tokenizer *tok;
    REQUIRE(tok || (tok = tokenizer_load("tests/fixtures/colour", &(struct error){0})));
    struct buf back = {0};
    REQUIRE(round_trip(tok, text, len, false, &back) == fuzz_is_utf8(text, len));
    if (len && fuzz_is_utf8(text, len))
        REQUIRE(back.len == len && memcmp(back.data, text, len) == 0);
    buf_free(&back);
}

/* A valid id in the millions makes tables so long that little else would get tried. */
static bool has_costly_id(struct piece file) {
    size_t digits = 0;
    for (size_t i = 0; i < file.len; i++) {
        if (digits >= 5 && digits <= 7 && strchr(",}", file.data[i]))
            return true;
        digits = isdigit((unsigned char)file.data[i]) ? digits + 1 : 0;
    }
    return false;
}

static void try_file(struct piece file, const char *text, size_t len) {
    struct error err = {0};
    struct tokenizer *tok = tokenizer_parse(file.data, file.len, &err);
    struct buf back = {0};
    if (tok)
        round_trip(tok, text, len, true, &back);
    else
        fuzz_require_refusal(&err);
    buf_free(&back);
    tokenizer_free(tok);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct piece file = fuzz_take(&data, &size, '\0');
    if (!file.len)
        try_text((const char *)data, size);
    else if (!has_costly_id(file))
        try_file(file, (const char *)data, size);
    free(file.data);
    return 0;
}
