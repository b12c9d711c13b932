/* pattern.h: the patterns of a tokenizer.json, which are written for Oniguruma, run by PCRE2.
 * Read-only once compiled; each thread brings its own search. */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "lib/base/error.h"
#include "lib/text/span.h"

/* Starts as {0}. */
struct pattern {
    pcre2_code *code;
    pcre2_match_context *context;
    bool in_threes; /* the code finds whole numbers, which are then cut up */
};

/* Set `text` and `data`, which several searches of one thread may share. */
struct search {
    struct span text;
    pcre2_match_data *data;
    size_t begin, end; /* of the last match */
    size_t from, number_end;
};

enum status pattern_compile(struct pattern *p, const char *source, bool literal, struct error *err);
void pattern_free(struct pattern *p);
/* Finds the next match. ST_NOT_FOUND after the last; ST_NO_MEMORY if PCRE2 gave up. */
enum status pattern_next(const struct pattern *p, struct search *s);
