#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "deploy/placement.h"
#include "lib/base/macros.h"
#include "lib/base/rng.h"

#define GIB (UINT64_C(1) << 30)

struct example {
    uint64_t gib[8]; /* of each card; 0 ends the list */
    size_t workers, ranks, encoders;
    const char *worker_gpus, *encoder_gpus;
    const char *expected; /* "workers' cards | encoders' cards", or a part of the refusal */
};

static enum status plan(const struct example *e, struct placement *out, struct error *err) {
    struct placement_request r = {.workers = e->workers,
                                  .ranks = e->ranks,
                                  .encoders = e->encoders,
                                  .encoder_bytes = 4 * GIB,
                                  .share = 0.9};
    for (; r.n_cards < COUNT_OF(e->gib) && e->gib[r.n_cards]; r.n_cards++)
        r.card_bytes[r.n_cards] = e->gib[r.n_cards] * GIB;
    TRY(card_list_parse(e->worker_gpus, &r.worker_cards, err));
    TRY(card_list_parse(e->encoder_gpus, &r.encoder_cards, err));
    return placement_plan(&r, out, err);
}

static void test_members_get_the_expected_cards(void **state) {
    (void)state;
    static const struct example examples[] = {
        {{80}, 1, 1, 1, .expected = "0|0"},
        {{80}, 2, 1, 2, .expected = "00|00"},
        {{80, 80}, 1, 1, 0, .expected = "0|"},
        {{80, 80}, 1, 1, 2, .expected = "0|11"},
        {{80, 80}, 1, 2, 2, .expected = "01|01"},
        {{80, 80}, 3, 1, 1, .expected = "010|1"},
        {{80, 80, 80}, 2, 2, 1, .expected = "0101|2"},
        {{80, 80, 80, 80}, 1, 2, 3, .expected = "01|232"},
        {{80, 80, 80, 80, 80, 80, 80, 80}, 2, 4, 2, .expected = "01234567|01"},
        {{24, 80, 24, 80}, 1, 2, 2, .expected = "13|02"},
        {{80, 8}, 1, 1, 2, .expected = "0|10"}, /* the spare card holds only one */
        {{80, 80, 80}, 2, 1, 1, .encoder_gpus = "0", .expected = "12|0"},
        {{80, 80, 80}, 1, 2, 1, .worker_gpus = "2,0", .expected = "20|1"},
        {{80}, 1, 4, 1, .worker_gpus = "0,0,0,0", .expected = "0000|0"},
    };
    for (size_t i = 0; i < COUNT_OF(examples); i++) {
        struct placement p = {0};
        assert_int_equal(plan(&examples[i], &p, &(struct error){0}), ST_OK);
        char text[32] = {0}, *at = text;
        for (size_t k = 0; k < p.worker_cards.n; k++)
            *at++ = (char)('0' + p.worker_cards.cards[k]);
        *at++ = '|';
        for (size_t k = 0; k < p.encoder_cards.n; k++)
            *at++ = (char)('0' + p.encoder_cards.cards[k]);
        assert_string_equal(text, examples[i].expected);
    }
}

static void test_refusals_name_their_cause(void **state) {
    (void)state;
    static const struct example examples[] = {
        {{80, 80}, 1, 4, 1, .expected = "4 ranks need as many GPUs"},
        {{80, 80}, 2, 2, 1, .worker_gpus = "0,1", .expected = "which makes 4, not 2"},
        {{80, 80}, 1, 1, 1, .encoder_gpus = "0,1", .expected = "--encoder-gpus: give one GPU"},
        {{80, 80}, 1, 1, 1, .worker_gpus = "2", .expected = "--worker-gpus: there is no GPU 2"},
        {{8}, 1, 1, 2, .expected = "gives 7.2 GiB of GPU 0, but its 2 encoders"},
        {{80, 4}, 1, 1, 1, .encoder_gpus = "1", .expected = "gives 3.6 GiB of GPU 1"},
    };
    for (size_t i = 0; i < COUNT_OF(examples); i++) {
        struct error err = {0};
        assert_int_not_equal(plan(&examples[i], &(struct placement){0}, &err), ST_OK);
        if (!strstr(err.text, examples[i].expected))
            fail_msg("'%s' lacks '%s'", err.text, examples[i].expected);
    }
}

static void test_malformed_lists_are_refused(void **state) {
    (void)state;
    static const char *const texts[] = {"", ",", "0,", "0,,1", "-1", "+1", " 1", "0;1", "64", "a"};
    struct card_list list;
    struct error err;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        assert_int_equal(card_list_parse(texts[i], &list, &err), ST_INVALID);
    char too_long[2 * COUNT_OF(list.cards) + 2] = {0};
    for (size_t i = 0; i < sizeof too_long - 1; i++)
        too_long[i] = i % 2 ? ',' : '0';
    assert_int_equal(card_list_parse(too_long, &list, &err), ST_INVALID);
    assert_int_equal(card_list_parse(too_long + 2, &list, &err), ST_OK);
}

static void test_budgets_leave_room_for_the_encoders(void **state) {
    (void)state;
    struct placement p = {0};
    struct error err;
    assert_int_equal(plan(&(struct example){{80}, 2, 1, 3, .expected = ""}, &p, &err), ST_OK);
    assert_true(p.budgets[1].share == 0.45);
    assert_int_equal(p.budgets[1].reserved, 6 * GIB);
    assert_int_equal(plan(&(struct example){{80, 80}, 2, 1, 1, .expected = ""}, &p, &err), ST_OK);
    assert_true(p.budgets[0].share == 0.9 && p.budgets[1].share == 0.9);
    assert_int_equal(p.budgets[0].reserved, 4 * GIB);
    assert_int_equal(p.budgets[1].reserved, 0);
}

static double claimed(const struct placement_request *r, const struct placement *p, size_t card) {
    double bytes = 0;
    for (size_t i = 0; i < r->encoders; i++)
        bytes += p->encoder_cards.cards[i] == card ? (double)r->encoder_bytes : 0;
    for (size_t i = 0; i < r->workers; i++)
        if (memchr(&p->worker_cards.cards[i * r->ranks], (int)card, r->ranks))
            bytes +=
                p->budgets[i].share * (double)r->card_bytes[card] - (double)p->budgets[i].reserved;
    return bytes;
}

static void test_no_card_is_ever_overbooked(void **state) {
    (void)state;
    struct rng rng = {.seed = 1};
    int placed = 0;
    for (int round = 0; round < 5000; round++) {
        struct placement_request r = {.n_cards = 1 + rng_below(&rng, 8),
                                      .workers = 1 + rng_below(&rng, 4),
                                      .ranks = (size_t)1 << rng_below(&rng, 4),
                                      .encoders = rng_below(&rng, 6),
                                      .encoder_bytes = 3 * GIB,
                                      .reserved = rng_below(&rng, 2) * GIB,
                                      .share = 0.9};
        for (size_t card = 0; card < r.n_cards; card++)
            r.card_bytes[card] = (24 + rng_below(&rng, 57)) * GIB;
        while (round % 2 && r.worker_cards.n < r.workers * r.ranks)
            r.worker_cards.cards[r.worker_cards.n++] = (uint8_t)rng_below(&rng, r.n_cards);
        struct placement p;
        if (placement_plan(&r, &p, &(struct error){0}) != ST_OK) {
            assert_true(!r.worker_cards.n && r.ranks > r.n_cards);
            continue;
        }
        placed++;
        for (size_t card = 0; card < r.n_cards; card++)
            assert_true(claimed(&r, &p, card) <=
                        0.9 * (double)r.card_bytes[card] - (double)r.reserved + 1);
    }
    assert_true(placed > 2500);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_members_get_the_expected_cards),
        cmocka_unit_test(test_refusals_name_their_cause),
        cmocka_unit_test(test_malformed_lists_are_refused),
        cmocka_unit_test(test_budgets_leave_room_for_the_encoders),
        cmocka_unit_test(test_no_card_is_ever_overbooked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
