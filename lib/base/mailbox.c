#include "lib/base/mailbox.h"

#include <pthread.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/mem.h"

struct mailbox {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    struct mail *first, **end;
};

struct mailbox *mailbox_new(void) {
    struct mailbox *box = xcalloc(1, sizeof *box);
    pthread_mutex_init(&box->lock, NULL);
    pthread_cond_init(&box->posted, NULL);
    box->end = &box->first;
    return box;
}

void mailbox_free(struct mailbox *box) {
    if (!box)
        return;
    pthread_cond_destroy(&box->posted);
    pthread_mutex_destroy(&box->lock);
    free(box);
}

void mailbox_post(struct mailbox *box, struct mail *mail) {
    mail->next = NULL;
    pthread_mutex_lock(&box->lock);
    *box->end = mail;
    box->end = &mail->next;
    /* Under the lock, because the reader may free the box once it has the last mail. */
    pthread_cond_signal(&box->posted);
    pthread_mutex_unlock(&box->lock);
}

struct mail *mailbox_take(struct mailbox *box, uint64_t deadline_ns) {
    struct timespec until = clock_timespec(deadline_ns);
    pthread_mutex_lock(&box->lock);
    while (!box->first && clock_ns() < deadline_ns)
        pthread_cond_clockwait(&box->posted, &box->lock, CLOCK_MONOTONIC, &until);
    struct mail *mail = box->first;
    if (mail) {
        box->first = mail->next;
        if (!box->first)
            box->end = &box->first;
    }
    pthread_mutex_unlock(&box->lock);
    return mail;
}
