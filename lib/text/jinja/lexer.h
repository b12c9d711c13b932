/* lexer.h: a template's source as tokens, with trim_blocks and lstrip_blocks applied. */
#pragma once

#include "lib/text/jinja/value.h"

enum token_kind {
    T_END,
    T_TEXT,
    T_OPEN_PRINT, /* {{ */
    T_OPEN_TAG,   /* {% */
    T_CLOSE,      /* of either */
    T_NAME,
    T_SYMBOL,
    T_LITERAL,
};

struct token {
    enum token_kind kind;
    int line;
    struct span text;   /* as written */
    struct value value; /* of a literal */
};

/* The tokens end with T_END. They and their text live in the job's arena. */
const struct token *lex(struct job *job, struct span source);
