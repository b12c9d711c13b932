#include "router/output/stops.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

/* One step of Knuth, Morris and Pratt's search. */
static uint16_t extend(const struct stop *stop, uint16_t matched, char c) {
    while (matched && stop->text[matched] != c)
        matched = stop->borders[matched];
    return matched + (stop->text[matched] == c);
}

void stops_add(struct stops *s, const char *text, size_t len) {
    struct stop stop = {.text = xmemdup(text, len),
                        .len = (uint16_t)len,
                        .borders = xcalloc(len + 1, sizeof *stop.borders)};
    for (size_t i = 1; i < len; i++)
        stop.borders[i + 1] = extend(&stop, stop.borders[i], text[i]);
    s->items = xrealloc(s->items, s->count + 1, sizeof *s->items);
    s->items[s->count++] = stop;
}

const struct stop *stops_read(struct stops *s, const char *text, size_t len, size_t *used) {
    const struct stop *found = NULL;
    for (*used = 0; *used < len && !found; ++*used) {
        for (size_t i = 0; i < s->count; i++) {
            struct stop *stop = &s->items[i];
            stop->matched = extend(stop, stop->matched, text[*used]);
            if (stop->matched < stop->len)
                continue;
            stop->matched = stop->borders[stop->len];
            if (!found || stop->len > found->len)
                found = stop;
        }
    }
    return found;
}

size_t stops_in_doubt(const struct stops *s) {
    size_t longest = 0;
    for (size_t i = 0; i < s->count; i++)
        longest = MAX(longest, s->items[i].matched);
    return longest;
}

void stops_restart(struct stops *s) {
    for (size_t i = 0; i < s->count; i++)
        s->items[i].matched = 0;
}

bool stops_mention(const struct stops *s, const char *text) {
    bool found = false;
    for (size_t i = 0; i < s->count; i++)
        found |= memmem(s->items[i].text, s->items[i].len, text, strlen(text)) != NULL;
    return found;
}

size_t stops_bytes(const struct stops *s) {
    size_t bytes = 0;
    for (size_t i = 0; i < s->count; i++)
        bytes += sizeof *s->items + s->items[i].len * (1 + sizeof *s->items->borders);
    return bytes;
}

void stops_free(struct stops *s) {
    for (size_t i = 0; i < s->count; i++) {
        free(s->items[i].text);
        free(s->items[i].borders);
    }
    free(s->items);
    *s = (struct stops){0};
}
