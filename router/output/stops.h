/* stops.h: finds the first stop string in text that comes in pieces, in time linear in the text.
 * The result does not depend on where the pieces are cut. Starts as {0}. One thread at a time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { STOPS_MAX_COUNT = 64, STOPS_MAX_BYTES = 1024 };

struct stop {
    char *text;
    uint16_t len;
    uint16_t matched;  /* how much of it the text so far ends with */
    uint16_t *borders; /* for each prefix, its longest other prefix that is also its suffix */
};

struct stops {
    struct stop *items;
    size_t count;
};

/* Copies a string of 1 to STOPS_MAX_BYTES bytes. */
void stops_add(struct stops *s, const char *text, size_t len);
/* Reads until a stop string is complete and returns it (the longest, if several end together), or
 * NULL. *used is the number of bytes read; reading may go on from there. */
const struct stop *stops_read(struct stops *s, const char *text, size_t len, size_t *used);
/* How many of the last bytes read may yet turn out to begin a stop string. */
size_t stops_in_doubt(const struct stops *s);
/* Goes on as if nothing had been read. */
void stops_restart(struct stops *s);
/* Whether one of the strings holds this text. */
bool stops_mention(const struct stops *s, const char *text);
/* The memory that they take. */
size_t stops_bytes(const struct stops *s);
void stops_free(struct stops *s);
