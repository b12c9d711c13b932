/* spans.h: the parts of one prompt that take embedding rows, and the rows that have come for
 * them. A span is held from when it is asked for until it is prefilled, and counts against the
 * budget all that time. One that is awaited is never dropped alone, so a piece can never belong
 * to an earlier asking. One thread. */
#pragma once

#include "lib/base/error.h"
#include "proto/tessera.pb-c.h"
#include "worker/prefix_keys.h"

/* Shared by the sequences of one link, so that a router which sends no rows holds up no other.
 * Counted in rows. */
struct row_budget {
    uint64_t limit, used;
    uint32_t users;
    bool spent; /* the planner's: an earlier sequence is waiting for room */
};

struct piece;

struct span {
    uint32_t start, rows;
    uint8_t content[CONTENT_BYTES];
    uint32_t arrived;
    bool held;
    struct piece *first, *last;
};

struct spans {
    struct span *items;
    uint32_t count;
    uint32_t next;    /* the first that is not wholly prefilled */
    uint32_t awaited; /* those held that have not wholly arrived */
    struct row_budget *budget;
};

/* ST_INVALID unless the spans are in order, apart and inside the prompt. */
enum status spans_check(const Pb__Submit *submit, struct error *err);
/* Shares the budget, which the last spans_fini frees. */
void spans_init(struct spans *s, const Pb__Submit *submit, struct row_budget *budget);
void spans_fini(struct spans *s);

/* Whether the budget has room for a span. It always has if it holds only the `beside` rows that the
 * span must be prefilled with. */
bool spans_can_hold(const struct spans *s, uint32_t index, uint64_t beside);
void spans_hold(struct spans *s, uint32_t index);
/* Takes the message's bytes if they are the next rows of a held span; else ST_INVALID. */
enum status spans_receive(struct spans *s, Pb__Rows *rows, uint32_t width, struct error *err);
/* Frees the last span, from `first` on, that has wholly arrived; false if there is none. */
bool spans_drop_last(struct spans *s, uint32_t first);
/* Frees the spans that lie before this token; one that is awaited goes when it has come. */
void spans_pass(struct spans *s, uint32_t token);

/* The first token of [from, end) whose row is missing, or end. */
uint32_t spans_ready_until(const struct spans *s, uint32_t from, uint32_t end);
/* Lists the rows of tokens [from, end), which a step has from its token `at` on. Writes at most
 * one entry for each token and returns how many. */
uint32_t spans_list_rows(const struct spans *s, uint32_t from, uint32_t end, uint32_t at,
                         struct step_rows *out);
