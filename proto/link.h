/* link.h: the connection between a router and one member: a control lane and a bulk lane, each
 * in order. listener.h makes links at the router, and member.h at a member.
 *
 * A link reports LINK_OPENED, then its messages, then exactly one LINK_CLOSED. It exchanges
 * heartbeats by itself. Any thread may use it until the LINK_CLOSED event is freed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/error.h"
#include "lib/base/macros.h"
#include "lib/base/mailbox.h"
#include "proto/tessera.pb-c.h"

enum lane { LANE_CONTROL, LANE_BULK, LANE_COUNT };

enum {
    LINK_MAX_CONTROL_BYTES = 32 << 20, /* one message */
    LINK_MAX_BULK_BYTES = 256 << 20,
    LINK_MAX_QUEUED_BYTES = 1 << 30, /* one lane's unsent messages */
    /* Cut rows to this size, but at least one row. A piece is copied by one thread after another on
     * its way to a worker, and small ones keep them all busy. */
    LINK_ROWS_PIECE_BYTES = 256 << 10,
};

static inline uint32_t link_piece_rows(size_t row_bytes) {
    return (uint32_t)MAX(1, LINK_ROWS_PIECE_BYTES / row_bytes);
}

struct link;

enum link_event_kind { LINK_OPENED, LINK_MESSAGE, LINK_CLOSED };

struct link_event {
    struct mail mail; /* the receiver's to use */
    enum link_event_kind kind;
    struct link *link;
    /* LINK_MESSAGE: a body that the peer's role may send, in which no Key, Sampling or Load is
     * NULL. Values are not checked. To keep a bytes field without a copy, take its data (release
     * it with free) and set the field to {0}. */
    Pb__Message *message;
    const char *reason; /* LINK_CLOSED */
    bool orderly; /* LINK_CLOSED: by link_close at either end, and not by a death or an error */
};

/* Runs on the link's threads, one call at a time for each link, and owns the event. It must not
 * wait: post the event to a loop. */
typedef void link_handler(void *context, struct link_event *event);

/* Freeing a LINK_CLOSED event frees its link too. Other events may be freed later than that. */
void link_event_free(struct link_event *event);

/* Copies the message, picks its lane and returns without waiting. The only failure is
 * ST_TOO_LARGE, which leaves the link open. A closed link drops the message, and one whose queue
 * would pass LINK_MAX_QUEUED_BYTES closes: either way LINK_CLOSED tells the owner. */
enum status link_send(struct link *link, const Pb__Message *message, struct error *err);
/* LINK_MESSAGE_OF(CANCEL, cancel, &body) is a const Pb__Message * that lives as long as the block.
 */
#define LINK_MESSAGE_OF(CASE, field, body)                                                         \
    (&(const Pb__Message){.base = PROTOBUF_C_MESSAGE_INIT(&pb__message__descriptor),               \
                          .body_case = PB__MESSAGE__BODY_##CASE,                                   \
                          .field = (body)})

size_t link_queued_bytes(struct link *link, enum lane lane);
/* Returns at once. What is queued is still delivered and the peer learns the reason; LINK_CLOSED
 * follows within the heartbeat timeout. May be called again. */
void link_close(struct link *link, const char *reason);

/* What the member said when it joined; NULL at the member's end. */
const Pb__Hello *link_hello(const struct link *link);
/* One pointer for the owner, NULL at first. Not synchronised. */
void link_set_owner(struct link *link, void *owner);
void *link_owner(const struct link *link);
