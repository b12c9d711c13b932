#include "worker/holds.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum { REMEMBERED = 4096 };

struct holds {
    uint64_t ring[REMEMBERED], n_added;
    struct link **links;
    size_t n_links, capacity;
};

struct holds *holds_new(void) {
    return xcalloc(1, sizeof(struct holds));
}

void holds_free(struct holds *h) {
    free((void *)h->links);
    free(h);
}

static void tell(struct link *link, const uint64_t *conversations, size_t n) {
    Pb__Holds holds = PB__HOLDS__INIT;
    holds.conversations = (uint64_t *)conversations;
    holds.n_conversations = n;
    struct error err;
    if (n)
        link_send(link, LINK_MESSAGE_OF(HOLDS, holds, &holds), &err);
}

void holds_note_link(struct holds *h, const struct link_event *event) {
    if (event->kind == LINK_OPENED) {
        h->links = (struct link **)xgrow((void *)h->links, &h->capacity, h->n_links + 1,
                                         sizeof(struct link *));
        h->links[h->n_links++] = event->link;
        size_t next = h->n_added % REMEMBERED;
        tell(event->link, h->ring + next, h->n_added >= REMEMBERED ? REMEMBERED - next : 0);
        tell(event->link, h->ring, next);
    }
    for (size_t i = 0; event->kind == LINK_CLOSED && i < h->n_links; i++)
        if (h->links[i] == event->link)
            h->links[i] = h->links[--h->n_links];
}

void holds_add(struct holds *h, uint64_t conversation) {
    h->ring[h->n_added++ % REMEMBERED] = conversation;
    for (size_t i = 0; i < h->n_links; i++)
        tell(h->links[i], &conversation, 1);
}
