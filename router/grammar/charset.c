#include "router/grammar/charset.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "lib/base/macros.h"

/* Where each run of code points of one category starts, and then one past the last. */
static struct words runs;

static void find_runs(void) {
    for (int32_t c = 0; c <= CHAR_MAX_CODE; c++)
        if (c == 0 || utf8proc_category(c) != utf8proc_category(c - 1))
            words_push(&runs, (uint32_t)c);
    words_push(&runs, CHAR_MAX_CODE + 1);
}

void charset_add(struct words *set, uint32_t low, uint32_t high) {
    words_push(set, low);
    words_push(set, high);
}

bool charset_add_category(struct words *set, const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_runs);
    size_t before = set->len, len = strlen(name);
    for (size_t i = 0; len > 0 && i + 1 < runs.len; i++)
        if (strncmp(utf8proc_category_string((int32_t)runs.at[i]), name, len) == 0)
            charset_add(set, runs.at[i], runs.at[i + 1] - 1);
    return set->len > before;
}

void charset_tidy(struct words *set) {
    if (set->len == 0)
        return;
    qsort(set->at, set->len / 2, 2 * sizeof *set->at, words_compare);
    size_t len = 2;
    for (size_t i = 2; i < set->len; i += 2) {
        if (set->at[i] <= set->at[len - 1] + 1) {
            set->at[len - 1] = MAX(set->at[len - 1], set->at[i + 1]);
        } else {
            set->at[len++] = set->at[i];
            set->at[len++] = set->at[i + 1];
        }
    }
    set->len = len;
}

void charset_invert(struct words *set) {
    charset_tidy(set);
    struct words rest = {0};
    uint32_t from = 0;
    for (size_t i = 0; i < set->len; i += 2) {
        if (set->at[i] > from)
            charset_add(&rest, from, set->at[i] - 1);
        from = set->at[i + 1] + 1;
    }
    if (from <= CHAR_MAX_CODE)
        charset_add(&rest, from, CHAR_MAX_CODE);
    free(set->at);
    *set = rest;
}

enum coverage charset_covers(const struct words *set, uint32_t low, uint32_t high) {
    size_t first = 0, end = set->len / 2;
    while (first < end) {
        size_t middle = (first + end) / 2;
        if (set->at[2 * middle + 1] < low)
            first = middle + 1;
        else
            end = middle;
    }
    if (2 * first == set->len || set->at[2 * first] > high)
        return COVERS_NONE;
    return set->at[2 * first] <= low && set->at[2 * first + 1] >= high ? COVERS_ALL : COVERS_SOME;
}
