/* sequence.h: one attempt at a request, from its Submit to its ending. One thread. */
#pragma once

#include "lib/grammar/matcher.h"
#include "worker/kv_ledger.h"
#include "worker/runner.h"
#include "worker/spans.h"

enum { MAX_STOP_TOKENS = 64, MAX_LOGIT_BIASES = STEP_MAX_BIASES - MAX_STOP_TOKENS };

struct link;

/* Whose work it is. */
struct seq_id {
    struct link *link;
    Pb__Key key;
    char trace_id[129];
};

struct seq {
    struct seq_id id;
    int32_t priority;

    int32_t *tokens;
    struct position *positions; /* of the prompt, or NULL */
    uint32_t next_position;
    uint32_t n_prompt;
    uint32_t n_tokens;  /* known to the host */
    uint32_t n_pending; /* more, which steps in flight will sample */
    uint32_t n_cached;  /* in the pages once those steps have run; without a slot, expected to be */
    uint32_t n_planned; /* in the step that is being planned */
    uint32_t max_len;   /* it ends at this many; a readout counts as a token */
    uint32_t grain;     /* see runner_grain */

    struct sampling sampling;
    uint32_t min_tokens;
    uint32_t stop_tokens[MAX_STOP_TOKENS], n_stop_tokens;
    /* The client's, and the same with the stop tokens banned. */
    struct token_bias *biases, *early_biases;
    uint32_t n_biases, n_early_biases;
    struct matcher *matcher; /* after the tokens known to the host; NULL without a grammar */
    uint64_t mask_debt;      /* its work that steps have not yet paid for */
    bool resting;            /* it sits out steps for that */
    struct readout readout;

    struct spans spans;
    struct kv_holding kv;
    struct prefix_keys keys;
    bool following;     /* it waits for a prefix that another computes */
    struct seq *leader; /* that other, until it ends */
    uint32_t n_reused;  /* prompt tokens that it found cached */
    size_t bytes;       /* of host memory, rows aside */
    bool paused, answered;
    uint32_t preemptions;
    uint32_t flights;                /* a bit for each step in flight that has it, oldest lowest */
    uint64_t run_ns;                 /* of the steps that had it */
    uint64_t arrived_at, started_at; /* the second is 0 before its first step */
    uint64_t waiting_since;          /* when it last began to wait, or last got rows */
};

struct seq_id seq_identify(struct link *link, const Pb__Submit *submit);
/* ST_INVALID, naming the field, for anything that this model could not run. */
enum status seq_check(const Pb__Submit *submit, const struct runner_info *model, struct error *err);
/* For a Submit that has passed the check. Copies what it needs. */
struct seq *seq_new(struct link *link, const Pb__Submit *submit, const struct runner_info *model,
                    const struct kv_ledger *kv, struct row_budget *budget);
void seq_free(struct seq *seq, struct kv_ledger *kv);

static inline uint32_t seq_length(const struct seq *seq) {
    return seq->n_tokens + seq->n_pending;
}

/* The longest chunk of up to so many tokens that it may run next, which can be none. */
uint32_t seq_chunk(const struct seq *seq, uint32_t most);
/* The tokens that a step could take from it now, given a slot and pages. */
uint32_t seq_runnable(const struct seq *seq);
/* The cached tokens that its next step has to show the penalties. */
uint32_t seq_skipped(const struct seq *seq);
/* Its entry in a step, for the n_planned tokens from n_cached on. */
struct step_seq seq_step(const struct seq *seq);
/* Adds the oldest pending token, and says whether that ends the sequence. */
Pb__Finish seq_append(struct seq *seq, int32_t token);
