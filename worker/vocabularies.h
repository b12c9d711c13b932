/* vocabularies.h: what each router has said that the tokens spell, which its grammars are matched
 * against. Starts as {0}. A link is only a name here. One thread. */
#pragma once

#include "lib/grammar/matcher.h"
#include "proto/tessera.pb-c.h"

struct link;

struct vocabularies {
    struct link_vocabulary *first;
};

void vocabularies_fini(struct vocabularies *v);
/* Takes the place of the link's last. If it is wrong, the link's grammars are refused with why. */
void vocabularies_set(struct vocabularies *v, const struct link *link,
                      const Pb__Vocabulary *vocabulary, uint32_t vocab_size);
void vocabularies_drop(struct vocabularies *v, const struct link *link);
/* A matcher of the Submit's grammar, past the tokens that earlier attempts generated. It outlives
 * the vocabulary, and the caller frees it. NULL on failure. */
struct matcher *vocabularies_match(const struct vocabularies *v, const struct link *link,
                                   const Pb__Submit *submit, struct error *err);
