#include "router/runtime/inbox.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "lib/base/mem.h"

enum { MAIL_A_TURN = 64 };

struct inbox {
    struct mailbox *box;
    int bell;
    void (*receive)(void *context, struct mail *mail);
    void *context;
};

/* False if it stopped early, so that a flood of mail cannot keep the loop from its sockets. */
static bool deliver_some(struct inbox *in) {
    for (int i = 0; i < MAIL_A_TURN; i++) {
        struct mail *mail = mailbox_take(in->box, 0);
        if (!mail)
            return true;
        in->receive(in->context, mail);
    }
    return false;
}

static void on_bell(void *context) {
    struct inbox *in = context;
    eventfd_read(in->bell, &(eventfd_t){0});
    if (!deliver_some(in))
        eventfd_write(in->bell, 1);
}

struct inbox *inbox_new(struct http_server *loop, void (*receive)(void *context, struct mail *mail),
                        void *context) {
    struct inbox *in = xmalloc(sizeof *in);
    *in = (struct inbox){mailbox_new(), eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), receive, context};
    http_server_watch(loop, in->bell, on_bell, in);
    return in;
}

void inbox_post(struct inbox *in, struct mail *mail) {
    mailbox_post(in->box, mail);
    eventfd_write(in->bell, 1);
}

void inbox_free(struct inbox *in) {
    while (!deliver_some(in))
        continue;
    mailbox_free(in->box);
    close(in->bell);
    free(in);
}
