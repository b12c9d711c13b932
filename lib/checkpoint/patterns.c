#include "lib/checkpoint/patterns.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/mem.h"

void patterns_add(struct patterns *p, struct error *err, const char *fmt, ...) {
    if (err->code != ST_OK)
        return;
    char *source;
    va_list args;
    va_start(args, fmt);
    if (vasprintf(&source, fmt, args) < 0)
        abort();
    va_end(args);
    int code;
    PCRE2_SIZE offset;
    pcre2_code *compiled = pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                                         &code, &offset, NULL);
    if (compiled) {
        p->compiled = xgrow(p->compiled, &p->capacity, p->n + 1, sizeof *p->compiled);
        p->compiled[p->n++] = compiled;
    } else {
        PCRE2_UCHAR why[128];
        pcre2_get_error_message(code, why, sizeof why);
        error_set(err, ST_INVALID, "the pattern of modules '%s' is broken: %s", source, why);
    }
    free(source);
}

int patterns_find(const struct patterns *p, const char *name) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    if (!match)
        abort();
    size_t i = 0;
    while (i < p->n && pcre2_match(p->compiled[i], (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0,
                                   match, NULL) < 0)
        i++;
    pcre2_match_data_free(match);
    return i < p->n ? (int)i : -1;
}

void patterns_free(struct patterns *p) {
    for (size_t i = 0; i < p->n; i++)
        pcre2_code_free(p->compiled[i]);
    free(p->compiled);
    *p = (struct patterns){0};
}
