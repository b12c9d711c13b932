/* placement.h: which GPU each member of `tessera serve` gets, and how much of it. Pure
 * arithmetic. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

enum { MAX_CARDS = 64, MAX_POOL = 64, MAX_RANKS = 8 };

/* CUDA indices, which may repeat. */
struct card_list {
    size_t n;
    uint8_t cards[MAX_POOL * MAX_RANKS];
};

struct placement_request {
    size_t n_cards; /* at least 1 */
    uint64_t card_bytes[MAX_CARDS];
    size_t encoders, workers, ranks;
    uint64_t encoder_bytes;
    double share;      /* of each card, for the whole cluster */
    uint64_t reserved; /* the part of that share to leave alone */
    /* Empty, or a card for each encoder and for each rank of each worker in turn. */
    struct card_list encoder_cards, worker_cards;
};

struct placement {
    struct card_list encoder_cards, worker_cards;
    /* A worker may take share * total - reserved bytes of each of its cards. */
    struct worker_budget {
        double share;
        uint64_t reserved;
    } budgets[MAX_POOL];
};

/* Reads "0,1,1". NULL is the empty list. */
enum status card_list_parse(const char *text, struct card_list *out, struct error *err);

/* Workers take the largest cards, and share them only when there are too few. Encoders take the
 * cards that are left, or else sit where they cost a rank the least. On every card the budgets
 * and the encoders together stay within the share, so members may start in any order. */
enum status placement_plan(const struct placement_request *request, struct placement *out,
                           struct error *err);
