#include "lib/text/resplit.h"

#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/text/tokenizer/parts.h"

struct tokenizer *resplit_new(const struct tokenizer *tok, const char *pattern, struct error *err) {
    if (!tok->splitter.byte_level) {
        error_set(err, ST_INVALID, "tokenizer.json is not byte-level");
        return NULL;
    }
    struct tokenizer *view = xmemdup(tok, sizeof *tok);
    view->splitter =
        (struct splitter){.steps = {{.space = span_of(" ")}}, .n_steps = 1, .byte_level = true};
    if (pattern_compile(&view->splitter.steps[0].pattern, pattern, false, err) == ST_OK)
        return view;
    resplit_free(view);
    return NULL;
}

void resplit_free(struct tokenizer *tok) {
    if (tok)
        splitter_free(&tok->splitter);
    free(tok);
}
