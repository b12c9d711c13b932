/* Masks are made on the engine's thread, so a costly grammar would hold up the whole batch. Its
 * sequence runs up a debt of work instead, and sits out steps until they have paid that off. */
#include "worker/scheduler_state.h"

/* In the matcher's units: about 0.3 ms, and one walk over a large vocabulary. */
enum { STEP_WORK = 60000, MAX_DEBT = 600000 };
/* Small masks hide behind the forward pass, but a long one stalls it, so it is paid off slowly. */
enum { RESTING_DIVISOR = 4 };

void mask_debts_review(struct sched *s, uint64_t now) {
    bool others_run = false;
    for (size_t rank = 0; rank < s->n_seqs; rank++) {
        struct seq *seq = s->seqs[rank];
        seq->mask_debt += seq->matcher ? matcher_take_work(seq->matcher) : 0;
        if (!seq->resting && seq->mask_debt > MAX_DEBT)
            seq->waiting_since = now; /* so that it keeps its place through a short rest */
        seq->resting = seq->mask_debt > MAX_DEBT;
        others_run |= seq->kv.resident && seq_runnable(seq);
    }
    for (size_t rank = 0; rank < s->n_seqs && !others_run; rank++) {
        s->seqs[rank]->mask_debt = MIN(s->seqs[rank]->mask_debt, MAX_DEBT);
        s->seqs[rank]->resting = false;
    }
}

void mask_debts_pay(struct sched *s) {
    uint64_t left = STEP_WORK, n_debtors = 0;
    for (size_t rank = 0; rank < s->n_seqs; rank++)
        n_debtors += s->seqs[rank]->mask_debt > 0;
    for (size_t rank = 0; rank < s->n_seqs && n_debtors; rank++) {
        struct seq *seq = s->seqs[rank];
        uint64_t share = MIN(seq->mask_debt, left / n_debtors);
        n_debtors -= seq->mask_debt > 0;
        seq->mask_debt -= seq->resting ? share / RESTING_DIVISOR : share;
        left -= share;
    }
}
