/* Both ends of the link over real sockets in a temporary folder. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "proto/listener.h"
#include "proto/member.h"
#include "proto/wire.h"

#define PATIENCE (20 * NS_PER_S)
#define assert_contains(text, part) assert_non_null(strstr(text, part))

struct world {
    char dir[32], *url;
    struct mailbox *at_router;
    struct listener *listener;
    struct member *member;
    struct link *to_member, *to_router;
    struct wire raw[LANE_COUNT]; /* a member played by hand */
    struct error err;
};

static enum status admit(void *context, const Pb__Hello *hello, struct error *err) {
    (void)context;
    return strcmp(hello->fingerprint, "other") == 0 ? error_set(err, ST_INVALID, "another model")
                                                    : ST_OK;
}

static void post(void *context, struct link_event *event) {
    mailbox_post(((struct world *)context)->at_router, &event->mail);
}

static struct listener *listen_at(struct world *w, const char *url, double heartbeat_timeout) {
    return listener_open(&(struct listener_config){url, heartbeat_timeout, admit, post, w, {0}},
                         &w->err);
}

static void start_router(struct world *w, double heartbeat_timeout) {
    w->listener = listen_at(w, w->url, heartbeat_timeout);
    assert_non_null(w->listener);
}

static void start_member(struct world *w, char *fingerprint) {
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = PB__ROLE__ROLE_WORKER;
    hello.id = "w0";
    hello.fingerprint = fingerprint;
    w->member = member_start(w->url, &hello, &w->err);
    assert_non_null(w->member);
}

static enum status stop_member(struct world *w) {
    enum status status = member_leave(w->member, ST_OK, &w->err);
    w->member = NULL;
    return status;
}

static struct link_event *of_kind(struct link_event *event, enum link_event_kind kind) {
    assert_non_null(event);
    assert_int_equal(event->kind, kind);
    return event;
}

static struct link_event *router_gets(struct world *w, enum link_event_kind kind) {
    return of_kind((struct link_event *)mailbox_take(w->at_router, clock_ns() + PATIENCE), kind);
}

static struct link_event *member_gets(struct world *w, enum link_event_kind kind) {
    return of_kind(member_next(w->member, clock_ns() + PATIENCE), kind);
}

static struct link *link_of(struct link_event *event) {
    struct link *link = event->link;
    link_event_free(event);
    return link;
}

static void assert_reason(struct link_event *closed, const char *part) {
    assert_contains(closed->reason, part);
    link_event_free(closed);
}

static void await_link(struct world *w) {
    w->to_member = link_of(router_gets(w, LINK_OPENED));
    w->to_router = link_of(member_gets(w, LINK_OPENED));
}

static void connect_both(struct world *w, double heartbeat_timeout) {
    start_router(w, heartbeat_timeout);
    start_member(w, "same");
    await_link(w);
}

static Pb__Welcome *raw_hello(struct world *w, const Pb__Hello *hello) {
    struct wire *wire = &w->raw[LANE_CONTROL];
    wire_hang_up(wire);
    assert_int_equal(wire_dial(wire, w->url, &w->err), ST_OK);
    assert_int_equal(wire_send(wire, &hello->base, &w->err), ST_OK);
    Pb__Welcome *welcome =
        wire_receive(wire, &pb__welcome__descriptor, WIRE_MAX_JOIN_BYTES, &w->err);
    assert_non_null(welcome);
    wire_hang_up(wire);
    return welcome;
}

/* Claims `length` bytes and sends n. */
static void raw_write(struct world *w, enum lane lane, uint32_t length, const void *bytes,
                      size_t n) {
    struct frame *frame = xmalloc(sizeof *frame + sizeof length + n);
    frame->size = sizeof length + n;
    for (size_t i = 0; i < sizeof length; i++)
        frame->bytes[i] = (uint8_t)(length >> 8 * i);
    memcpy(frame->bytes + sizeof length, bytes, n);
    assert_int_equal(wire_write(&w->raw[lane], frame, &w->err), ST_OK);
    free(frame);
}

static Pb__Hello good_hello(void) {
    Pb__Hello hello = PB__HELLO__INIT;
    hello.protocol = hello.oldest_protocol = PROTOCOL_NEWEST;
    hello.role = PB__ROLE__ROLE_WORKER;
    return hello;
}

static void raw_join(struct world *w) {
    Pb__Hello hello = good_hello();
    Pb__Welcome *welcome = raw_hello(w, &hello);
    const char *urls[] = {welcome->control_url, welcome->bulk_url};
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        wire_hang_up(&w->raw[lane]);
        assert_int_equal(wire_dial(&w->raw[lane], urls[lane], &w->err), ST_OK);
    }
    pb__welcome__free_unpacked(welcome, NULL);
    w->to_member = link_of(router_gets(w, LINK_OPENED));
}

static enum status send_rows(struct world *w, uint32_t index, uint8_t *data, size_t bytes) {
    Pb__Key key = PB__KEY__INIT;
    Pb__Rows rows = PB__ROWS__INIT;
    rows.key = &key;
    rows.span = index;
    rows.rows = (ProtobufCBinaryData){bytes, data};
    return link_send(w->to_member, LINK_MESSAGE_OF(ROWS, rows, &rows), &w->err);
}

static void send_load(struct world *w, uint64_t steps) {
    Pb__Load load = PB__LOAD__INIT;
    load.steps = steps;
    member_send_load(w->member, &load);
}

static void expect_load(struct world *w, uint64_t steps) {
    struct link_event *event = router_gets(w, LINK_MESSAGE);
    assert_int_equal(event->message->body_case, PB__MESSAGE__BODY_LOAD);
    assert_int_equal(event->message->load->steps, steps);
    link_event_free(event);
}

static int count_files(const char *path) {
    DIR *dir = opendir(path);
    int n = 0;
    for (const struct dirent *entry; dir && (entry = readdir(dir));)
        n += entry->d_name[0] != '.';
    return dir ? closedir(dir), n : -1;
}

static int set_up(void **state) {
    struct world *w = *state = xcalloc(1, sizeof *w);
    snprintf(w->dir, sizeof w->dir, "/tmp/tessera-link-XXXXXX");
    w->url = xasprintf("ipc://%s/router", mkdtemp(w->dir));
    w->at_router = mailbox_new();
    for (int lane = 0; lane < LANE_COUNT; lane++)
        wire_init(&w->raw[lane], PATIENCE / NS_PER_MS);
    return 0;
}

/* Removing the folder shows that no socket file is left. */
static int tear_down(void **state) {
    struct world *w = *state;
    if (w->member)
        stop_member(w);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        wire_fini(&w->raw[lane]);
    listener_close(w->listener);
    for (struct mail *mail; (mail = mailbox_take(w->at_router, 0));)
        link_event_free((struct link_event *)mail);
    mailbox_free(w->at_router);
    int result = rmdir(w->dir);
    free(w->url);
    free(w);
    return result;
}

static void member_waits_for_a_router_and_follows_its_restart(void **state) {
    struct world *w = *state;
    start_member(w, "same");
    assert_null(member_next(w->member, clock_ns() + 100 * NS_PER_MS));
    for (int round = 0; round < 3; round++) {
        start_router(w, 30);
        await_link(w);
        assert_string_equal(link_hello(w->to_member)->id, "w0");
        assert_int_equal(link_hello(w->to_member)->pid, getpid());
        assert_int_equal(count_files(w->dir), 1);
        listener_close(w->listener);
        w->listener = NULL;
        assert_reason(router_gets(w, LINK_CLOSED), "stopping");
        assert_reason(member_gets(w, LINK_CLOSED), "the router is stopping");
    }
}

static void bulk_arrives_whole_and_in_order_before_a_close(void **state) {
    struct world *w = *state;
    enum { COUNT = 40, BYTES = 1 << 20 };
    connect_both(w, 30);
    uint8_t *data = xmalloc(BYTES);
    for (uint32_t i = 0; i < COUNT; i++)
        assert_int_equal(send_rows(w, i, memset(data, (int)i, BYTES), BYTES - i), ST_OK);
    link_close(w->to_member, "enough");
    for (uint32_t i = 0; i < COUNT; i++) {
        struct link_event *event = member_gets(w, LINK_MESSAGE);
        assert_int_equal(event->message->rows->span, i);
        assert_int_equal(event->message->rows->rows.len, BYTES - i);
        assert_int_equal(
            memcmp(event->message->rows->rows.data, memset(data, (int)i, BYTES), BYTES - i), 0);
        link_event_free(event);
    }
    assert_reason(member_gets(w, LINK_CLOSED), "enough");
    assert_int_equal(send_rows(w, 0, data, 1), ST_OK);
    assert_int_equal(link_queued_bytes(w->to_member, LANE_BULK), 0);
    free(data);
}

static void sigterm_drains_and_loses_no_message(void **state) {
    struct world *w = *state;
    enum { COUNT = 3000 };
    connect_both(w, 30);
    assert_false(member_draining(w->member));
    raise(SIGTERM);
    assert_null(member_next(w->member, clock_ns() + PATIENCE));
    assert_true(member_draining(w->member));
    for (uint64_t i = 0; i < COUNT; i++)
        send_load(w, i);
    assert_int_equal(stop_member(w), ST_OK);

    struct link_event *event = router_gets(w, LINK_MESSAGE);
    assert_int_equal(event->message->body_case, PB__MESSAGE__BODY_DRAINING);
    link_event_free(event);
    for (uint64_t i = 0; i < COUNT; i++)
        expect_load(w, i);
    assert_reason(router_gets(w, LINK_CLOSED), "drained");
    assert_null(mailbox_take(w->at_router, clock_ns() + 100 * NS_PER_MS));
}

static void a_refused_member_learns_why(void **state) {
    struct world *w = *state;
    start_router(w, 30);
    start_member(w, "other");
    assert_null(member_next(w->member, clock_ns() + PATIENCE));
    assert_true(member_draining(w->member));
    assert_int_equal(stop_member(w), ST_INVALID);
    assert_contains(w->err.text, "another model");
    assert_null(mailbox_take(w->at_router, 0));
}

static void a_bad_hello_is_refused_by_name(void **state) {
    struct world *w = *state;
    start_router(w, 30);
    Pb__Hello hellos[] = {good_hello(), good_hello(), good_hello(), good_hello()};
    hellos[0].protocol = hellos[0].oldest_protocol = PROTOCOL_NEWEST + 1;
    hellos[1].role = PB__ROLE__ROLE_UNKNOWN;
    hellos[2].id = "\xff";
    hellos[3].protocol = PROTOCOL_NEWEST + 1; /* newer, but it speaks ours too; it never dials */
    const char *refusals[] = {"protocols", "role", "UTF-8", ""};
    for (size_t i = 0; i < COUNT_OF(hellos); i++) {
        Pb__Welcome *welcome = raw_hello(w, &hellos[i]);
        assert_contains(welcome->refusal, refusals[i]);
        assert_int_equal(welcome->protocol, *refusals[i] ? 0 : PROTOCOL_NEWEST);
        pb__welcome__free_unpacked(welcome, NULL);
    }
    listener_close(w->listener);
    w->listener = NULL;
    assert_null(mailbox_take(w->at_router, 0));
}

static void heartbeats_keep_an_idle_link_open(void **state) {
    struct world *w = *state;
    connect_both(w, 0.5);
    assert_null(member_next(w->member, clock_ns() + 1500 * NS_PER_MS));
    send_load(w, 7);
    expect_load(w, 7);
}

static void a_peer_that_reads_nothing_blocks_no_send_and_is_dropped(void **state) {
    struct world *w = *state;
    enum { COUNT = 16, BYTES = 1 << 20 };
    uint8_t *data = xcalloc(1, BYTES);
    start_router(w, 1);
    raw_join(w);
    for (uint32_t i = 0; i < COUNT; i++)
        assert_int_equal(send_rows(w, i, data, BYTES), ST_OK);
    free(data);
    assert_int_equal(link_queued_bytes(w->to_member, LANE_BULK) / BYTES, COUNT);
    assert_reason(router_gets(w, LINK_CLOSED), "heartbeat");
}

static void one_lost_lane_closes_the_link(void **state) {
    struct world *w = *state;
    start_router(w, 60);
    raw_join(w);
    wire_hang_up(&w->raw[LANE_BULK]);
    assert_reason(router_gets(w, LINK_CLOSED), "lost");
}

static void a_peer_can_die_in_the_middle_of_large_messages(void **state) {
    struct world *w = *state;
    enum { ROUNDS = 100, BYTES = 1 << 20 };
    uint8_t *data = xcalloc(1, BYTES);
    start_router(w, 60);
    for (uint32_t round = 0; round < ROUNDS; round++) {
        raw_join(w);
        for (uint32_t i = 0; i < 3; i++)
            assert_int_equal(send_rows(w, i, data, BYTES), ST_OK);
        Pb__Message *first = wire_receive(&w->raw[LANE_BULK], &pb__message__descriptor,
                                          LINK_MAX_BULK_BYTES, &w->err);
        assert_non_null(first);
        pb__message__free_unpacked(first, NULL);
        raw_write(w, LANE_BULK, BYTES, data, (size_t)BYTES / ROUNDS * round);
        wire_hang_up(&w->raw[round % LANE_COUNT]);
        assert_reason(router_gets(w, LINK_CLOSED), "lost");
    }
    free(data);
}

static void a_broken_message_closes_only_its_link(void **state) {
    struct world *w = *state;
    static const struct {
        const char *bytes, *reason;
        uint32_t len;
    } cases[] = {
        {"\x1a\x7f", "unpacked", 2},
        {"\xaa\x01\x02\x0a\x00", "'cancel' message came from the wrong", 5},
        {"\xba\x01\x00", "'want_rows' message lacks", 3},
        {"\xca\x01\x04\x0a\x00\x12\x00", "'step' message lacks", 7},
    };
    connect_both(w, 0.5);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        raw_join(w);
        /* A body from a later release is ignored. */
        raw_write(w, LANE_CONTROL, 3, "\xfa\x07\x00", 3);
        raw_write(w, LANE_CONTROL, cases[i].len, cases[i].bytes, cases[i].len);
        assert_reason(router_gets(w, LINK_CLOSED), cases[i].reason);
    }
    send_load(w, 1);
    expect_load(w, 1);
}

static void sizes_are_limited_both_ways(void **state) {
    struct world *w = *state;
    uint8_t *data = xcalloc(1, LINK_MAX_BULK_BYTES);
    start_router(w, 60);
    raw_join(w);
    assert_int_equal(send_rows(w, 0, data, LINK_MAX_BULK_BYTES), ST_TOO_LARGE);
    assert_contains(w->err.text, "'rows'");
    assert_null(mailbox_take(w->at_router, 0));
    raw_write(w, LANE_CONTROL, LINK_MAX_CONTROL_BYTES + 1, "", 0);
    assert_reason(router_gets(w, LINK_CLOSED), "over the limit");
    free(data);
}

static void bad_addresses_are_refused(void **state) {
    struct world *w = *state;
    assert_null(wire_router_url("tcp://router:7000", &w->err));
    assert_contains(w->err.text, "no TCP");
    assert_null(wire_router_url("ipc://relative", &w->err));
    char *too_long = xasprintf("%s%070d", w->url, 0);
    assert_null(listen_at(w, too_long, 1));
    assert_contains(w->err.text, "at most 97 bytes");
    free(too_long);

    FILE *file = fopen(wire_path(w->url), "w");
    assert_true(file && fclose(file) == 0);
    assert_null(listen_at(w, w->url, 1));
    assert_int_equal(unlink(wire_path(w->url)), 0);

    start_router(w, 30);
    assert_null(listen_at(w, w->url, 1));
    assert_contains(w->err.text, "in use");
    start_member(w, "same");
    await_link(w);
}

static void a_caller_that_babbles_or_is_silent_keeps_nobody_out(void **state) {
    struct world *w = *state;
    start_router(w, 30);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        assert_int_equal(wire_dial(&w->raw[lane], w->url, &w->err), ST_OK);
    raw_write(w, LANE_CONTROL, UINT32_MAX, "", 0);
    start_member(w, "same");
    await_link(w);
}

static void the_default_address_is_private(void **state) {
    struct world *w = *state;
    struct stat st;
    setenv("XDG_RUNTIME_DIR", w->dir, 1);
    char *folder = xasprintf("%s/tessera", w->dir);
    struct listener *listener = listen_at(w, NULL, 1);
    assert_non_null(listener);
    assert_int_equal(stat(wire_path(listener_url(listener)), &st), 0);
    assert_int_equal(st.st_mode & ALLPERMS, 0600);
    listener_close(listener);

    assert_int_equal(chmod(folder, 0750), 0);
    assert_null(listen_at(w, NULL, 1));
    assert_contains(w->err.text, "only you");
    assert_int_equal(rmdir(folder), 0);
    free(folder);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    log_init("test", LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        TEST(member_waits_for_a_router_and_follows_its_restart),
        TEST(bulk_arrives_whole_and_in_order_before_a_close),
        TEST(sigterm_drains_and_loses_no_message),
        TEST(a_refused_member_learns_why),
        TEST(a_bad_hello_is_refused_by_name),
        TEST(heartbeats_keep_an_idle_link_open),
        TEST(a_peer_that_reads_nothing_blocks_no_send_and_is_dropped),
        TEST(one_lost_lane_closes_the_link),
        TEST(a_peer_can_die_in_the_middle_of_large_messages),
        TEST(a_broken_message_closes_only_its_link),
        TEST(sizes_are_limited_both_ways),

        TEST(the_default_address_is_private),
        TEST(bad_addresses_are_refused),
        TEST(a_caller_that_babbles_or_is_silent_keeps_nobody_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
