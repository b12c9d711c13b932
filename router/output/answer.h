/* answer.h: turns a request's tokens into text, and keeps both until a dialect has written them.
 * No I/O. One thread at a time. */
#pragma once

#include "lib/text/detokenizer.h"
#include "proto/tessera.pb-c.h"
#include "router/output/message.h"
#include "router/output/stops.h"

enum finish { FINISH_NONE, FINISH_STOP, FINISH_LENGTH };

struct pick {
    int32_t token; /* -1 where the worker gave fewer alternatives than were asked for */
    float logprob;
};

/* A marker's token, by where its text lies in the answer's. */
struct marker_at {
    enum marker marker;
    size_t begin, end;
};

/* Set the first group of fields and leave the rest zero. */
struct answer {
    struct detokenizer detokenizer;
    struct stops stops;
    bool include_stop; /* in the text */
    uint32_t min_tokens, max_tokens, top_logprobs;

    struct message message; /* once it is begun, the ready text goes there */
    bool stops_skip_reasoning;
    uint32_t n_tokens, n_reasoning_tokens; /* in all */
    size_t n_bytes;
    enum finish finish;
    const struct stop *stop_string; /* what ended it, or NULL */
    bool by_stop_token;
    int32_t last_token;
    struct marker_at *markers; /* that the message has yet to get */
    size_t n_markers, markers_capacity;

    /* What has come since answer_sent. */
    struct buf text;
    size_t n_ready; /* bytes of the text that can be no part of a stop string; whole characters */
    uint32_t n_new; /* tokens */
    struct pick *picks;
    size_t picks_capacity;
};

/* Before any token, and after the stop strings. They then pass over reasoning, unless one of them
 * spells its end. */
void answer_begin_message(struct answer *a, struct message_rules rules);
/* Of one that has no tokens yet. */
struct answer answer_copy(const struct answer *a);
/* For an output with a token, while the answer has not finished. */
void answer_push(struct answer *a, const Pb__Output *output);
/* Finishes an answer whose worker has stopped, unless its last token already did. */
void answer_close(struct answer *a);
/* New token i, followed by its top_logprobs alternatives. */
const struct pick *answer_picks(const struct answer *a, uint32_t i);
/* Forgets the ready text and the new tokens. */
void answer_sent(struct answer *a);
void answer_free(struct answer *a);
