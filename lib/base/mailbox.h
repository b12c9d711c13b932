/* mailbox.h: a first-in, first-out queue that any thread posts to and a loop waits on. It holds
 * no memory of its own and has no limit: whoever posts bounds what is outstanding. */
#pragma once

#include <stdint.h>

#define MAILBOX_FOREVER UINT64_MAX

/* The first member of whatever is posted. */
struct mail {
    struct mail *next;
};

struct mailbox;

struct mailbox *mailbox_new(void);
/* Accepts NULL. Mail still inside is not freed: take it first. */
void mailbox_free(struct mailbox *box);
/* Never waits for the reader, who owns the mail from now on. */
void mailbox_post(struct mailbox *box, struct mail *mail);
/* The oldest mail, or NULL once clock_ns() has reached the deadline; 0 does not wait. */
struct mail *mailbox_take(struct mailbox *box, uint64_t deadline_ns);
