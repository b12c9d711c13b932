/* Both ends of the link over real sockets, in a temporary folder and on the loopback address. */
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
#include "proto/handshake.h"
#include "proto/listener.h"
#include "proto/member.h"
#include "tests/unit/proto/certificate.h"

#define PATIENCE (20 * NS_PER_S)
#define assert_contains(text, part) assert_non_null(strstr(text, part))

#define SECRET "a secret of some length"

struct world {
    char dir[32], *url, *certificate;
    struct mailbox *at_router;
    struct listener *listener;
    struct member *member;
    struct link *to_member, *to_router;
    struct wire *raw[LANE_COUNT]; /* a member played by hand */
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

static struct join_options join_with(const struct world *w) {
    return (struct join_options){
        .secret = SECRET, .tls_cert = w->certificate, .tls_ca = w->certificate};
}

static struct listener *listen_at(struct world *w, const char *url, double heartbeat_timeout) {
    return listener_open(
        &(struct listener_config){url, heartbeat_timeout, admit, post, w, join_with(w)}, &w->err);
}

static void start_router(struct world *w, double heartbeat_timeout) {
    w->listener = listen_at(w, w->url, heartbeat_timeout);
    assert_non_null(w->listener);
    free(w->url);
    w->url = xstrdup(listener_url(w->listener));
}

static void start_member(struct world *w, char *fingerprint) {
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = PB__ROLE__ROLE_WORKER;
    hello.id = "w0";
    hello.fingerprint = fingerprint;
    w->member = member_open(&(struct common_options){.router = w->url, .join = join_with(w)},
                            &(struct member_options){.drain_timeout = 600}, &w->err);
    assert_non_null(w->member);
    member_join(w->member, &hello, NULL, NULL);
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

static Pb__Holder expect_load(struct world *w, uint64_t steps) {
    struct link_event *event = router_gets(w, LINK_MESSAGE);
    assert_int_equal(event->message->body_case, PB__MESSAGE__BODY_LOAD);
    assert_int_equal(event->message->load->steps, steps);
    Pb__Holder hold = event->message->load->hold;
    link_event_free(event);
    return hold;
}

static void await_link(struct world *w) {
    w->to_member = link_of(router_gets(w, LINK_OPENED));
    w->to_router = link_of(member_gets(w, LINK_OPENED));
    expect_load(w, 0);
}

static void connect_both(struct world *w, double heartbeat_timeout) {
    start_router(w, heartbeat_timeout);
    start_member(w, "same");
    await_link(w);
}

static void raw_hang_up(struct world *w, enum lane lane) {
    wire_free(w->raw[lane]);
    w->raw[lane] = NULL;
}

static const struct address *router_address(struct world *w) {
    static struct addresses parsed;
    assert_int_equal(addresses_parse(w->url, false, &parsed, &w->err), ST_OK);
    return parsed.items;
}

static struct wire *raw_dial(struct world *w) {
    struct wire *wire = wire_new(clock_ns() + PATIENCE);
    assert_int_equal(wire_dial(wire, router_address(w), &w->err), ST_OK);
    return wire;
}

/* NULL if it is refused. */
static Pb__Welcome *raw_hello(struct world *w, enum lane lane, const Pb__Hello *hello) {
    static const struct credentials credentials = {SECRET, sizeof SECRET - 1, NULL};
    raw_hang_up(w, lane);
    w->raw[lane] = raw_dial(w);
    struct handshake h = {
        .wire = w->raw[lane], .credentials = &credentials, .address = router_address(w)};
    uint64_t incarnation;
    assert_int_equal(handshake_await(&h, &incarnation, &w->err), ST_OK);
    return handshake_ask(&h, hello, &w->err);
}

/* Claims `length` bytes and sends n. */
static void raw_write(struct world *w, enum lane lane, uint32_t length, const void *bytes,
                      size_t n) {
    struct frame *frame = xmalloc(sizeof *frame + sizeof length + n);
    *frame = (struct frame){.size = sizeof length + n};
    for (size_t i = 0; i < sizeof length; i++)
        frame->bytes[i] = (uint8_t)(length >> 8 * i);
    memcpy(frame->bytes + sizeof length, bytes, n);
    assert_int_equal(wire_write(w->raw[lane], frame, &w->err), ST_OK);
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
    Pb__Welcome *first = raw_hello(w, LANE_CONTROL, &hello);
    assert_non_null(first);
    hello.ticket = first->ticket;
    Pb__Welcome *second = raw_hello(w, LANE_BULK, &hello);
    assert_non_null(second);
    pb__welcome__free_unpacked(first, NULL);
    pb__welcome__free_unpacked(second, NULL);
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
    return 0;
}

static int set_up_tcp(void **state) {
    set_up(state);
    struct world *w = *state;
    free(w->url);
    w->url = xstrdup("tcp://127.0.0.1:0");
    return 0;
}

static int set_up_tls(void **state) {
    set_up(state);
    struct world *w = *state;
    free(w->url);
    w->url = xstrdup("tls://127.0.0.1:0");
    w->certificate = xasprintf("%s/both.pem", w->dir);
    return !certificate_write(w->certificate);
}

/* Removing the folder shows that no socket file is left. */
static int tear_down(void **state) {
    struct world *w = *state;
    if (w->member)
        stop_member(w);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        raw_hang_up(w, lane);
    listener_close(w->listener);
    for (struct mail *mail; (mail = mailbox_take(w->at_router, 0));)
        link_event_free((struct link_event *)mail);
    mailbox_free(w->at_router);
    if (w->certificate)
        unlink(w->certificate);
    free(w->certificate);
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
    /* A closed link queues nothing more. The goodbye counts until its writer wakes. */
    assert_int_equal(send_rows(w, 0, data, BYTES), ST_OK);
    assert_true(link_queued_bytes(w->to_member, LANE_BULK) < 32);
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
        Pb__Welcome *welcome = raw_hello(w, LANE_CONTROL, &hellos[i]);
        assert_int_equal(welcome != NULL, !*refusals[i]);
        assert_contains(w->err.text, refusals[i]);
        assert_true(!welcome || welcome->protocol == PROTOCOL_NEWEST);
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
    enum { COUNT = 4, BYTES = 12 << 20 }; /* each more than the socket holds */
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
    raw_hang_up(w, LANE_BULK);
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
        Pb__Message *first =
            wire_receive(w->raw[LANE_BULK], &pb__message__descriptor, LINK_MAX_BULK_BYTES, &w->err);
        assert_non_null(first);
        pb__message__free_unpacked(first, NULL);
        raw_write(w, LANE_BULK, BYTES, data, (size_t)BYTES / ROUNDS * round);
        raw_hang_up(w, round % LANE_COUNT);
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
    static const char *const cases[][2] = {
        {"router:7000", "not tcp://"}, {"tcp://router", "not tcp://"},
        {"tcp://:1", "not tcp://"},    {"tcp://a:65536", "not tcp://"},
        {"tcp://a:1/", "not tcp://"},  {"tcp://::1:7", "not tcp://"},
        {"tls://[::1", "not tcp://"},  {"tcp://a:1,", "'' is not"},
        {"tcp://a:0", "port 0"},       {"ipc://relative", "starts with /"},
    };
    struct addresses parsed;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(addresses_parse(cases[i][0], false, &parsed, &w->err), ST_INVALID);
        assert_contains(w->err.text, cases[i][1]);
    }
    assert_int_equal(addresses_parse("ipc:///a, tls://[::1]:7", false, &parsed, &w->err), ST_OK);
    assert_true(parsed.count == 2 && parsed.items[1].transport == TRANSPORT_TLS);
    assert_true(strcmp(parsed.items[1].host, "::1") == 0 && parsed.items[1].port == 7);
    char *too_long = xasprintf("%s%080d", w->url, 0);
    assert_null(listen_at(w, too_long, 1));
    assert_contains(w->err.text, "at most 107 bytes");
    free(too_long);

    FILE *file = fopen(router_address(w)->host, "w");
    assert_true(file && fclose(file) == 0);
    assert_null(listen_at(w, w->url, 1));
    assert_int_equal(unlink(router_address(w)->host), 0);

    start_router(w, 30);
    assert_null(listen_at(w, w->url, 1));
    assert_contains(w->err.text, "in use");
    start_member(w, "same");
    await_link(w);
}

static void assert_dropped(struct world *w, struct wire *wire) {
    Pb__Challenge *challenge;
    while ((challenge = wire_receive(wire, &pb__challenge__descriptor, 100, &w->err)))
        pb__challenge__free_unpacked(challenge, NULL);
    assert_contains(w->err.text, "lost");
    wire_free(wire);
}

static void strangers_are_bounded_and_keep_nobody_out(void **state) {
    struct world *w = *state;
    enum { COUNT = 100 };
    struct wire *silent[COUNT];
    start_router(w, 30);
    for (int i = 0; i < COUNT; i++)
        silent[i] = raw_dial(w);
    w->raw[LANE_CONTROL] = raw_dial(w);
    raw_write(w, LANE_CONTROL, UINT32_MAX, "", 0);
    start_member(w, "same");
    await_link(w);
    for (int i = 0; i < COUNT; i++) /* the first for room, and the last for time */
        assert_dropped(w, silent[i]);
    send_load(w, 1);
    expect_load(w, 1);
}

static void a_bulk_lane_needs_an_unused_ticket(void **state) {
    struct world *w = *state;
    start_router(w, 30);
    Pb__Hello hello = good_hello();
    Pb__Welcome *first = raw_hello(w, LANE_CONTROL, &hello);
    hello.ticket = first->ticket;
    hello.ticket.data[0] ^= 1;
    assert_null(raw_hello(w, LANE_BULK, &hello));
    assert_int_equal(w->err.code, ST_BUSY);
    hello.ticket.data[0] ^= 1;
    pb__welcome__free_unpacked(raw_hello(w, LANE_BULK, &hello), NULL);
    link_of(router_gets(w, LINK_OPENED));
    assert_null(raw_hello(w, LANE_BULK, &hello));
    assert_contains(w->err.text, "ticket");
    pb__welcome__free_unpacked(first, NULL);
}

static void a_silent_bulk_lane_closes_the_link(void **state) {
    struct world *w = *state;
    Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
    struct mail *closed = NULL;
    start_router(w, 0.5);
    raw_join(w);
    for (uint64_t end = clock_ns() + PATIENCE; !closed;) {
        assert_true(clock_ns() < end);
        wire_send(w->raw[LANE_CONTROL], &LINK_MESSAGE_OF(HEARTBEAT, heartbeat, &heartbeat)->base,
                  &w->err);
        closed = mailbox_take(w->at_router, clock_ns() + 20 * NS_PER_MS);
    }
    assert_false(of_kind((struct link_event *)closed, LINK_CLOSED)->orderly);
    assert_reason((struct link_event *)closed, "heartbeat");
}

static void a_member_can_leave_at_any_moment_of_its_join(void **state) {
    struct world *w = *state;
    start_router(w, 30);
    for (useconds_t delay = 0; delay < 3000; delay += 10) {
        start_member(w, "same");
        usleep(delay);
        assert_int_equal(stop_member(w), ST_OK);
    }
}

static void send_hold(struct world *w, struct link *link, bool held) {
    Pb__Hold hold = PB__HOLD__INIT;
    hold.held = held;
    link_send(link, LINK_MESSAGE_OF(HOLD, hold, &hold), &w->err);
}

static void every_router_hears_the_load_and_who_holds_the_member(void **state) {
    struct world *w = *state, *other;
    set_up_tcp((void **)&other);
    start_router(w, 30);
    start_router(other, 30);
    char *first_url = w->url;
    w->url = xasprintf("%s,%s,%s", first_url, other->url, other->url);
    free(first_url);
    start_member(w, "same");
    await_link(w);
    other->member = w->member;
    await_link(other);
    other->member = NULL;

    Pb__Load load = PB__LOAD__INIT;
    load.running = load.steps = 1;
    member_note_load(w->member, &load);
    expect_load(w, 1);
    expect_load(other, 1);
    for (int round = 0; round < 2; round++) { /* the second to ask does not get it */
        send_hold(w, round ? w->to_member : other->to_member, true);
        assert_int_equal(expect_load(w, 1), PB__HOLDER__HOLD_OTHERS);
        assert_int_equal(expect_load(other, 1), PB__HOLDER__HOLD_YOURS);
    }
    assert_null(mailbox_take(other->at_router, clock_ns() + 200 * NS_PER_MS)); /* no second link */
    assert_int_equal(tear_down((void **)&other), 0);
    assert_int_equal(expect_load(w, 1), PB__HOLDER__HOLD_NONE);
}

static void the_default_address_is_private(void **state) {
    struct world *w = *state;
    struct stat st;
    setenv("XDG_RUNTIME_DIR", w->dir, 1);
    char *folder = xasprintf("%s/tessera", w->dir);
    struct listener *listener = listen_at(w, NULL, 1);
    assert_non_null(listener);
    assert_int_equal(stat(listener_url(listener) + strlen("ipc://"), &st), 0);
    assert_int_equal(st.st_mode & ALLPERMS, 0600);
    listener_close(listener);

    assert_int_equal(chmod(folder, 0750), 0);
    assert_null(listen_at(w, NULL, 1));
    assert_contains(w->err.text, "only you");
    assert_int_equal(rmdir(folder), 0);
    free(folder);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
#define TCP_TEST(name)                                                                             \
    { #name " over TCP", name, set_up_tcp, tear_down, NULL }
#define TLS_TEST(name)                                                                             \
    { #name " over TLS", name, set_up_tls, tear_down, NULL }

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
        TEST(every_router_hears_the_load_and_who_holds_the_member),
        TCP_TEST(bulk_arrives_whole_and_in_order_before_a_close),
        TCP_TEST(sigterm_drains_and_loses_no_message),
        TCP_TEST(a_refused_member_learns_why),
        TCP_TEST(a_peer_can_die_in_the_middle_of_large_messages),
        TCP_TEST(a_silent_bulk_lane_closes_the_link),
        TCP_TEST(a_bulk_lane_needs_an_unused_ticket),
        TCP_TEST(a_member_can_leave_at_any_moment_of_its_join),
        TLS_TEST(bulk_arrives_whole_and_in_order_before_a_close),
        TLS_TEST(sigterm_drains_and_loses_no_message),
        TCP_TEST(strangers_are_bounded_and_keep_nobody_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
