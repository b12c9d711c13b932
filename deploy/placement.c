#include "deploy/placement.h"

#include <ctype.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "lib/base/macros.h"

#define GIB 0x1p30

struct card_use {
    size_t encoders, ranks;
};

enum status card_list_parse(const char *text, struct card_list *out, struct error *err) {
    out->n = 0;
    for (const char *at = text; at;) {
        char *end;
        unsigned long card = strtoul(at, &end, 10);
        if (!isdigit((unsigned char)*at) || (*end && *end != ',') || card >= MAX_CARDS ||
            out->n == COUNT_OF(out->cards))
            return error_set(err, ST_INVALID, "'%.60s' is not a list of GPUs such as 0,1", text);
        out->cards[out->n++] = (uint8_t)card;
        at = *end ? end + 1 : NULL;
    }
    return ST_OK;
}

static enum status check_list(const char *flag, const struct card_list *list, size_t wanted,
                              const char *users, size_t n_cards, struct error *err) {
    if (list->n && list->n != wanted)
        return error_set(err, ST_INVALID, "%s: give one GPU for each %s, which makes %zu, not %zu",
                         flag, users, wanted, list->n);
    for (size_t i = 0; i < list->n; i++)
        if (list->cards[i] >= n_cards)
            return error_set(err, ST_INVALID, "%s: there is no GPU %d; `tessera gpus` lists %zu",
                             flag, list->cards[i], n_cards);
    return ST_OK;
}

/* What the card's ranks may divide; below 0 if its encoders do not fit. */
static double room(const struct placement_request *r, const struct card_use *use, size_t card) {
    return r->share * (double)r->card_bytes[card] - (double)r->reserved -
           (double)use[card].encoders * (double)r->encoder_bytes;
}

/* Rooms are compared in whole GiB, so that cards of one kind keep their order. */
static void sort_by_room(const struct placement_request *r, const struct card_use *use,
                         uint8_t *order) {
    for (size_t card = 0; card < r->n_cards; card++) {
        size_t at = card;
        for (; at && round(room(r, use, order[at - 1]) / GIB) < round(room(r, use, card) / GIB);
             at--)
            order[at] = order[at - 1];
        order[at] = (uint8_t)card;
    }
}

/* Workers that must share do so in whole groups, so that no rank waits for a busier card. */
static enum status place_workers(const struct placement_request *r, const struct card_use *use,
                                 struct card_list *out, struct error *err) {
    size_t groups = r->n_cards / r->ranks;
    if (!groups)
        return error_set(err, ST_INVALID,
                         "--tensor-parallel-size: %zu ranks need as many GPUs, and `tessera gpus` "
                         "lists %zu; to share one, which is slow, repeat it in --worker-gpus",
                         r->ranks, r->n_cards);
    uint8_t order[MAX_CARDS] = {0};
    sort_by_room(r, use, order);
    for (size_t worker = 0; worker < r->workers; worker++)
        for (size_t rank = 0; rank < r->ranks; rank++)
            out->cards[out->n++] = order[worker % groups * r->ranks + rank];
    return ST_OK;
}

static size_t pick_for_encoder(const struct placement_request *r, const struct card_use *use) {
    size_t spare = MAX_CARDS, shared = 0;
    double most_left = -INFINITY;
    for (size_t card = 0; card < r->n_cards; card++) {
        double left = room(r, use, card) - (double)r->encoder_bytes;
        bool emptier = spare == MAX_CARDS || use[card].encoders < use[spare].encoders;
        if (!use[card].ranks && left >= 0 && emptier)
            spare = card;
        if (use[card].ranks && left / (double)use[card].ranks > most_left) {
            most_left = left / (double)use[card].ranks;
            shared = card;
        }
    }
    return spare < MAX_CARDS ? spare : shared;
}

/* A card's room goes to its ranks in equal parts. One share and one reserve must serve for all of
 * a worker's cards, so each is set by the card that allows the least. */
static struct worker_budget budget(const struct placement_request *r, const struct card_use *use,
                                   const uint8_t *cards) {
    size_t own[MAX_CARDS] = {0};
    for (size_t rank = 0; rank < r->ranks; rank++)
        own[cards[rank]]++;
    double parts[MAX_RANKS], least = 1, reserved = 0;
    for (size_t rank = 0; rank < r->ranks; rank++) {
        parts[rank] = (double)own[cards[rank]] / (double)use[cards[rank]].ranks;
        least = fmin(least, parts[rank]);
    }
    for (size_t rank = 0; rank < r->ranks; rank++) {
        size_t card = cards[rank];
        double others = (double)(r->reserved + use[card].encoders * r->encoder_bytes);
        double unclaimed = (parts[rank] - least) * r->share * (double)r->card_bytes[card];
        reserved = fmax(reserved, parts[rank] * others - unclaimed);
    }
    return (struct worker_budget){least * r->share, (uint64_t)ceil(reserved)};
}

static enum status check_room(const struct placement_request *r, const struct card_use *use,
                              struct error *err) {
    for (size_t card = 0; card < r->n_cards; card++) {
        double given = r->share * (double)r->card_bytes[card], left = room(r, use, card);
        if (use[card].ranks ? left <= 0 : use[card].encoders && left < 0)
            return error_set(err, ST_NO_MEMORY,
                             "--gpu-memory-utilization gives %.1f GiB of GPU %zu, but its %zu "
                             "encoders and --gpu-memory-reserved take %.1f GiB",
                             given / GIB, card, use[card].encoders, (given - left) / GIB);
    }
    return ST_OK;
}

enum status placement_plan(const struct placement_request *r, struct placement *out,
                           struct error *err) {
    TRY(check_list("--encoder-gpus", &r->encoder_cards, r->encoders, "encoder", r->n_cards, err));
    TRY(check_list("--worker-gpus", &r->worker_cards, r->workers * r->ranks, "rank of each worker",
                   r->n_cards, err));
    *out = (struct placement){.encoder_cards = r->encoder_cards, .worker_cards = r->worker_cards};
    struct card_list *encoders = &out->encoder_cards, *workers = &out->worker_cards;
    struct card_use use[MAX_CARDS] = {0};
    for (size_t i = 0; i < encoders->n; i++)
        use[encoders->cards[i]].encoders++;
    if (!workers->n)
        TRY(place_workers(r, use, workers, err));
    for (size_t i = 0; i < workers->n; i++)
        use[workers->cards[i]].ranks++;
    while (encoders->n < r->encoders) {
        size_t card = pick_for_encoder(r, use);
        encoders->cards[encoders->n++] = (uint8_t)card;
        use[card].encoders++;
    }
    TRY(check_room(r, use, err));
    for (size_t i = 0; i < r->workers; i++)
        out->budgets[i] = budget(r, use, &workers->cards[i * r->ranks]);
    return ST_OK;
}
