/* prefix_cache.h: lets a sequence start from what earlier ones computed.
 *
 * Whole pages are shared as they are. An exact prefix that ends inside a page, and any prefix of a
 * model with recurrent state, is saved as a copy and loaded as a copy, at the few places where
 * prompts really part. Steps run in order, so whatever a launched step writes counts as cached at
 * once. One thread. */
#pragma once

#include "worker/sequence.h"

/* The length of the longest cached prefix that leaves a token to run. It holds nothing. */
uint32_t prefix_length(struct kv_ledger *kv, struct seq *seq);
/* Moves a sequence in with that prefix, or with a shorter one if pages are short, and returns its
 * length. A slot must be free. */
uint32_t prefix_move_in(struct kv_ledger *kv, struct seq *seq);
/* If `follower` would do well to wait until `leader` has run the start that they share, has the
 * leader save it at keys.offered, and returns true. */
bool prefix_offer(struct seq *leader, struct seq *follower);
/* Makes the sequence's whole pages findable, as far as its tokens are known. */
void prefix_publish(struct kv_ledger *kv, struct seq *seq);

/* Starts the lists of copies for a new step. */
void prefix_begin_step(struct kv_ledger *kv);
/* Adds what a sequence's entry loads and saves. Call it for all of a step's sequences before any of
 * them gives a page back. */
void prefix_add_copies(struct kv_ledger *kv, struct seq *seq, struct step_seq *entry);
/* Lets go of what was loaded and saved, which no other copy of this step can take any more. */
void prefix_end_step(struct kv_ledger *kv, struct step *step);
