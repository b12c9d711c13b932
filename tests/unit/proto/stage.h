/* stage.h: runs a member's loop on a thread, joined to a router that the test plays, with a device
 * whose work is done only when the test says so. For one test file to include, after cmocka. */
#pragma once

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"
#include "lib/base/thread.h"
#include "proto/listener.h"
#include "proto/member.h"

#define PATIENCE (20 * NS_PER_S)

static struct stage {
    char dir[32];
    struct mailbox *inbox;
    struct listener *listener;
    struct link *link;
    struct link_event *last;
    struct member *member;
    pthread_t thread;
    enum status (*loop)(struct member *, struct error *);
    enum status outcome;
    atomic_uint launched, finished, collected, progress;
    atomic_bool broken;
} stage;

static struct member_options stage_options = {.drain_timeout = 600, .progress_timeout = 600};

static uint32_t stage_progress(const void *device) {
    (void)device;
    return stage.progress;
}

static enum status stage_admit(void *context, const Pb__Hello *hello, struct error *err) {
    (void)context, (void)hello, (void)err;
    return ST_OK;
}

static void stage_post(void *context, struct link_event *event) {
    mailbox_post(context, &event->mail);
}

static void *stage_member(void *arg) {
    struct error err;
    stage.outcome = member_leave(stage.member, stage.loop(stage.member, &err), &err);
    return arg;
}

/* The next event but for Load and Draining; it lasts until the next call. */
static const struct link_event *stage_next(enum link_event_kind kind) {
    do {
        if (stage.last)
            link_event_free(stage.last);
        stage.last = (struct link_event *)mailbox_take(stage.inbox, clock_ns() + PATIENCE);
        assert_non_null(stage.last);
    } while (stage.last->message && (stage.last->message->body_case == PB__MESSAGE__BODY_LOAD ||
                                     stage.last->message->body_case == PB__MESSAGE__BODY_DRAINING));
    assert_int_equal(stage.last->kind, kind);
    return stage.last;
}

static const Pb__Message *stage_receive(Pb__Message__BodyCase body) {
    const Pb__Message *message = stage_next(LINK_MESSAGE)->message;
    assert_int_equal(message->body_case, body);
    return message;
}

static void stage_send(const Pb__Message *message) {
    struct error err;
    assert_int_equal(link_send(stage.link, message, &err), ST_OK);
}

static void stage_await_launches(uint32_t count) {
    for (uint64_t end = clock_ns() + PATIENCE; stage.launched < count && clock_ns() < end;)
        usleep(1000);
    assert_int_equal(stage.launched, count);
}

/* Skips to the next message of this kind. */
static void stage_await(Pb__Message__BodyCase body) {
    for (bool told = false; !told;) {
        struct link_event *event =
            (struct link_event *)mailbox_take(stage.inbox, clock_ns() + PATIENCE);
        assert_true(event && event->message);
        told = event->message->body_case == body;
        link_event_free(event);
    }
}

/* Returns once the member has said that it drains. */
static void stage_drain(void) {
    raise(SIGTERM);
    stage_await(PB__MESSAGE__BODY_DRAINING);
}

static void stage_reconnect(void) {
    link_close(stage.link, "the test drops it");
    /* The old link's end and the new one's start come from different threads. */
    for (int seen = 0; seen < 2;) {
        struct link_event *event =
            (struct link_event *)mailbox_take(stage.inbox, clock_ns() + PATIENCE);
        assert_non_null(event);
        seen += event->kind != LINK_MESSAGE;
        if (event->kind == LINK_OPENED)
            stage.link = event->link;
        link_event_free(event);
    }
}

static enum status stage_collect(struct error *err) {
    stage.collected++;
    return stage.broken ? error_set(err, ST_DEVICE, "the card is gone") : ST_OK;
}

static void stage_open(Pb__Role role, enum status (*loop)(struct member *, struct error *)) {
    struct error err;
    log_init("test", LOG_LEVEL_ERROR);
    stage =
        (struct stage){.dir = "/tmp/tessera-stage-XXXXXX", .inbox = mailbox_new(), .loop = loop};
    char *url = xasprintf("ipc://%s/router", mkdtemp(stage.dir));
    stage.listener = listener_open(
        &(struct listener_config){url, 60, stage_admit, stage_post, stage.inbox, {0}}, &err);
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = role;
    stage.member = member_open(&(struct common_options){.router = url}, &stage_options, &err);
    free(url);
    assert_true(stage.listener && stage.member);
    member_join(stage.member, &hello, stage_progress, NULL);
    stage.thread = thread_start(stage_member, NULL);
    stage.link = stage_next(LINK_OPENED)->link;
}

/* The member must leave next, by itself, for this reason. */
static void stage_close(enum status outcome, const char *reason) {
    assert_string_equal(stage_next(LINK_CLOSED)->reason, reason);
    assert_int_equal(stage.last->orderly, outcome == ST_OK);
    link_event_free(stage.last);
    pthread_join(stage.thread, NULL);
    assert_int_equal(stage.outcome, outcome);
    listener_close(stage.listener);
    mailbox_free(stage.inbox);
    assert_int_equal(rmdir(stage.dir), 0);
}
