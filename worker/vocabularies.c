#include "worker/vocabularies.h"

#include <stdlib.h>

#include "lib/base/mem.h"

struct link_vocabulary {
    struct link_vocabulary *next;
    const struct link *link;
    struct matcher_pool *pool; /* NULL after a failure */
    struct error failure;
};

void vocabularies_fini(struct vocabularies *v) {
    while (v->first)
        vocabularies_drop(v, v->first->link);
}

void vocabularies_set(struct vocabularies *v, const struct link *link,
                      const Pb__Vocabulary *vocabulary, uint32_t vocab_size) {
    vocabularies_drop(v, link);
    struct link_vocabulary *entry = xmalloc(sizeof *entry);
    *entry = (struct link_vocabulary){.next = v->first, .link = link};
    entry->pool = matcher_pool_new(vocabulary->tokens.data, vocabulary->tokens.len, vocab_size,
                                   &entry->failure);
    v->first = entry;
}

void vocabularies_drop(struct vocabularies *v, const struct link *link) {
    struct link_vocabulary **at = &v->first;
    while (*at && (*at)->link != link)
        at = &(*at)->next;
    struct link_vocabulary *entry = *at;
    if (!entry)
        return;
    *at = entry->next;
    matcher_pool_free(entry->pool);
    free(entry);
}

struct matcher *vocabularies_match(const struct vocabularies *v, const struct link *link,
                                   const Pb__Submit *submit, struct error *err) {
    const struct link_vocabulary *entry = v->first;
    while (entry && entry->link != link)
        entry = entry->next;
    if (!entry || !entry->pool) {
        error_set(err, ST_INVALID, "a grammar needs a vocabulary: %s",
                  entry ? entry->failure.text : "none has come");
        return NULL;
    }
    struct matcher *m = matcher_new(entry->pool, submit->grammar.data, submit->grammar.len, err);
    for (size_t i = submit->prompt_len; m && i < submit->n_tokens; i++) {
        if (matcher_advance(m, submit->tokens[i], err) != ST_OK) {
            matcher_free(m);
            m = NULL;
        }
    }
    return m;
}
