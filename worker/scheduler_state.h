/* scheduler_state.h: what the parts of the scheduler share. scheduler.c takes events, launcher.c
 * picks the moment for a step and builds it, and results.c takes what comes of it. row_planner.c
 * divides rows among the sequences, and planner.c pages and tokens. */
#pragma once

#include "worker/pace.h"
#include "worker/scheduler.h"
#include "worker/vocabularies.h"

/* Some of a step's sequences, in order, with NULL for one that has ended since. */
struct seq_list {
    struct seq **items;
    uint32_t n;
};

/* A step that was launched and is not yet committed. */
struct flight {
    struct seq_list sampled, read_out;
    uint32_t n_tokens;
    uint64_t started_at; /* at its launch, or when the one before it was done */
};

struct sched {
    struct sched_config config;
    struct sched_sink sink;
    struct kv_ledger kv;
    struct pace pace;
    Pb__Load totals;
    struct vocabularies vocabularies;
    bool draining;

    struct seq **seqs; /* by rank: priority, then age */
    size_t n_seqs;
    struct seq *eldest;    /* the first of a run of Submits with `more`, until its last; or NULL */
    uint64_t gather_until; /* how long a step waits for the rest of that run; or 0 */

    struct flight flights[STEPS_IN_FLIGHT]; /* oldest first */
    uint32_t n_flights;
    struct seq_list unmasked; /* of the newest flight */
    uint64_t decode_passes;   /* since the last of prompts, where they go apart */

    struct step step;
    struct seq **stepping; /* whose entries those are */
    struct step_seq *step_seqs;
    struct step_rows *step_rows;
};

/* Drops a sequence, after sending its ending or without. */
void sched_give_up(struct sched *s, struct seq *seq, Pb__Finish finish, const char *reason);
void sched_forget(struct sched *s, struct seq *seq);

/* Asks for as many spans as the budget has room for. */
void planner_ask_for_rows(struct sched *s, uint64_t now);
/* The most tokens for the next step. */
uint32_t planner_budget(const struct sched *s);
/* Sets n_planned of the sequences that run next and gives them slots and pages. Lowers *wake to
 * when waiting alone could change the outcome. */
void planner_fill_step(struct sched *s, uint64_t now, uint64_t *wake);

/* Before a plan: sets `resting` on those whose masks have cost too much, while others can run. */
void mask_debts_review(struct sched *s, uint64_t now);
/* Once for each step. */
void mask_debts_pay(struct sched *s);
