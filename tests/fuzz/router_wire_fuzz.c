/* Members' messages to a router that has a request with a picture, with a byte of 0xfe after each.
 * Whatever they say, the request gets tokens in order and ends once. */
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"
#include "proto/messages.h"
#include "router/dispatch/dispatch.h"
#include "tests/fuzz/fuzz.h"

enum { TILES = 2, ROWS = 2, WIDTH = 2, TOKENS = 6, VOCAB = 40, MAX_TOKENS = 4 };

struct owner {
    struct cut *cut;
    uint32_t n_tokens;
    bool ended;
};

static void on_send(void *link, const Pb__Message *message) {
    (void)link;
    uint8_t *packed = xmalloc(pb__message__get_packed_size(message));
    pb__message__pack(message, packed);
    free(packed);
}

static void on_cut(void *owner, uint32_t picture, struct cut *cut) {
    struct owner *o = owner;
    REQUIRE(picture == 0 && !o->cut);
    o->cut = cut;
}

static bool on_token(void *owner, const Pb__Output *output) {
    struct owner *o = owner;
    REQUIRE(!o->ended && output->has_token && output->index == o->n_tokens);
    return ++o->n_tokens < MAX_TOKENS;
}

static void on_end(void *owner, const struct error *failure) {
    struct owner *o = owner;
    REQUIRE(!o->ended && (!failure || failure->code != ST_OK));
    o->ended = true;
}

static void settle(struct dispatch *d, struct owner *o, uint64_t now) {
    dispatch_tick(d, now);
    while (o->cut) {
        struct cut *cut = o->cut;
        struct cut_tile tiles[TILES];
        for (int i = 0; i < TILES; i++)
            tiles[i] = (struct cut_tile){.image = {{1, 1}, xcalloc(3, 1)}, .key = {{(uint8_t)i}}};
        o->cut = NULL;
        dispatch_cut_done(d, cut, tiles, NULL, now);
    }
    dispatch_send_rows(d);
}

static struct member *join(struct dispatch *d, Pb__Role role) {
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = role;
    hello.id = role == PB__ROLE__ROLE_WORKER ? "worker" : "encoder";
    hello.row_width = WIDTH;
    hello.vocab_size = VOCAB;
    hello.max_batch_patches = hello.max_model_len = hello.max_num_seqs = hello.kv_pages = 64;
    hello.batch_slots = 2;
    return dispatch_join(d, &hello, d, NS_PER_S);
}

static void submit(struct dispatch *d, struct owner *owner) {
    static uint32_t tokens[TOKENS];
    static struct prompt_span spans[TILES] = {{1, ROWS, 0, {1, 1}, 1}, {3, ROWS, 0, {1, 1}, 1}};
    static struct prompt_picture picture = {.cut_bytes = 64, .n_spans = TILES};
    static const struct prompt prompt = {tokens, NULL, spans, &picture, TOKENS, TILES, 1};
    static const struct digest contents[TILES] = {{{1}}, {{2}}};
    static Pb__Sampling sampling = PB__SAMPLING__INIT;
    static Pb__Submit settings = PB__SUBMIT__INIT;
    static struct job_report report;
    settings.sampling = &sampling;
    settings.max_tokens = MAX_TOKENS;
    report = (struct job_report){0};
    struct job_spec spec = {.owner = owner,
                            .prompt = &prompt,
                            .settings = &settings,
                            .report = &report,
                            .contents = contents};
    struct job *job;
    REQUIRE(dispatch_submit(d, &spec, NS_PER_S, &job, &(struct error){0}) == ST_OK);
}

/* A link keeps the other messages to itself. */
static bool is_passed_on(const Pb__Message *m, const struct member *from) {
    return m && m->body_case && m->body_case != PB__MESSAGE__BODY_HEARTBEAT &&
           m->body_case != PB__MESSAGE__BODY_GOODBYE &&
           message_check(m, (struct party){.role = from->hello->role}, &(struct error){0}) == ST_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    log_init("fuzz", LOG_LEVEL_ERROR);
    struct metrics metrics = {0};
    struct owner owner = {0};
    struct dispatch_config config = {
        .actions = {.send = on_send, .cut = on_cut, .token = on_token, .end = on_end},
        .metrics = &metrics,
        .affinity = true,
        .max_cuts = 1,
        .pixel_memory = 1 << 20,
        .embedding_memory = 1 << 20,
        .embedding_cache_bytes = size % 2 << 20,
        .pool_wait_ns = 9 * NS_PER_S,
        .queue_wait_ns = 9 * NS_PER_S};
    struct dispatch *d = dispatch_new(&config);
    struct member *members[] = {join(d, PB__ROLE__ROLE_WORKER), join(d, PB__ROLE__ROLE_ENCODER)};
    submit(d, &owner);
    uint64_t now = NS_PER_S;
    for (settle(d, &owner, now); size; settle(d, &owner, now += NS_PER_S / 2)) {
        struct piece packed = fuzz_take(&data, &size, '\xfe');
        Pb__Message *message = pb__message__unpack(NULL, packed.len, (uint8_t *)packed.data);
        struct member *from = members[!is_passed_on(message, members[0])];
        if (is_passed_on(message, from))
            dispatch_receive(d, from, message, now);
        pb__message__free_unpacked(message, NULL);
        free(packed.data);
    }
    dispatch_fail_all(d, &(struct error){ST_UNAVAILABLE, "the input has ended"});
    settle(d, &owner, now);
    REQUIRE(owner.ended);
    dispatch_free(d);
    return 0;
}
