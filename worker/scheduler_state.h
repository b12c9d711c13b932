/* scheduler_state.h: what the halves of the scheduler share. scheduler.c takes events and picks
 * the moment for a step; planner.c divides rows, pages and tokens among the sequences. */
#pragma once

#include "worker/pace.h"
#include "worker/scheduler.h"

/* A step that was launched and is not yet committed. */
struct flight {
    struct seq **sampled; /* NULL for one that has ended since */
    uint32_t n_sampled, n_tokens;
    uint64_t started_at; /* at its launch, or when the one before it was done */
};

struct sched {
    struct sched_config config;
    struct sched_sink sink;
    struct kv_ledger kv;
    struct pace pace;
    Pb__Load totals;
    bool draining;

    struct seq **seqs; /* by rank: priority, then age */
    size_t n_seqs;

    struct flight flights[STEPS_IN_FLIGHT]; /* oldest first */
    uint32_t n_flights;

    struct step step;
    struct seq **stepping; /* whose entries those are */
    struct step_seq *step_seqs;
    struct step_rows *step_rows;
};

/* Asks for as many spans as the budget has room for. */
void planner_ask_for_rows(struct sched *s, uint64_t now);
/* Sets n_planned of the sequences that run next and gives them slots and pages. Lowers *wake to
 * when waiting alone could change the outcome. */
void planner_fill_step(struct sched *s, uint64_t now, uint64_t *wake);
