#include "router/cache/memo.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "lib/base/mem.h"

struct key {
    const void *data;
    size_t len;
};

struct note {
    struct key key; /* first, for the tree */
    TAILQ_ENTRY(note) entry;
    char bytes[]; /* the key, then the value */
};

struct memo {
    size_t key_bytes, value_bytes, room;
    void *tree;                /* clients steer the keys, and cannot make a tree slow */
    TAILQ_HEAD(, note) by_age; /* oldest first */
};

static int compare(const void *a, const void *b) {
    const struct key *x = a, *y = b;
    return memcmp(x->data, y->data, x->len);
}

struct memo *memo_new(size_t key_bytes, size_t value_bytes, size_t capacity) {
    struct memo *m = xmalloc(sizeof *m);
    *m = (struct memo){.key_bytes = key_bytes, .value_bytes = value_bytes, .room = capacity};
    TAILQ_INIT(&m->by_age);
    return m;
}

void memo_free(struct memo *m) {
    tdestroy(m->tree, free);
    free(m);
}

static struct note *touch(struct memo *m, const void *key) {
    struct note **found = tfind(&(struct key){key, m->key_bytes}, &m->tree, compare);
    if (!found)
        return NULL;
    TAILQ_REMOVE(&m->by_age, *found, entry);
    TAILQ_INSERT_TAIL(&m->by_age, *found, entry);
    return *found;
}

static struct note *blank_note(struct memo *m) {
    if (m->room) {
        m->room--;
        return xmalloc(sizeof(struct note) + m->key_bytes + m->value_bytes);
    }
    struct note *oldest = TAILQ_FIRST(&m->by_age);
    TAILQ_REMOVE(&m->by_age, oldest, entry);
    tdelete(oldest, &m->tree, compare);
    return oldest;
}

void memo_put(struct memo *m, const void *key, const void *value) {
    struct note *note = touch(m, key);
    if (!note) {
        note = blank_note(m);
        note->key = (struct key){memcpy(note->bytes, key, m->key_bytes), m->key_bytes};
        TAILQ_INSERT_TAIL(&m->by_age, note, entry);
        if (!tsearch(note, &m->tree, compare))
            abort(); /* as xmalloc does */
    }
    memcpy(note->bytes + m->key_bytes, value, m->value_bytes);
}

const void *memo_get(struct memo *m, const void *key) {
    const struct note *note = touch(m, key);
    return note ? note->bytes + m->key_bytes : NULL;
}
