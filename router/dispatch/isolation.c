#include "router/dispatch/isolation.h"

enum status isolation_blame(const struct isolation *iso, struct suspicion *s, bool alone,
                            struct error *verdict) {
    if (++s->deaths == DEATHS_TO_SUSPECT)
        pool_counters(iso->pool, iso->role)->isolations++;
    if (!alone || ++s->deaths_alone < DEATHS_TO_FAIL)
        return ST_OK;
    return error_set(verdict, ST_INVALID,
                     "%d %ss in a row died while they ran this request alone, so it is not tried "
                     "again",
                     DEATHS_TO_FAIL, pool_role_name(iso->role));
}

static void set_held(struct isolation *iso, struct member *member, bool held) {
    Pb__Hold body = PB__HOLD__INIT;
    body.held = member->held_here = held;
    if (member->hold == PB__HOLDER__HOLD_YOURS)
        member->hold = PB__HOLDER__HOLD_NONE;
    iso->held = held ? member : NULL;
    iso->config->actions.send(member->link, LINK_MESSAGE_OF(HOLD, hold, &body));
}

static struct member *least_busy(const struct isolation *iso, struct needs needs) {
    struct member *best = NULL, *member;
    TAILQ_FOREACH(member, &iso->pool->members, entry)
        if (pool_is_open(member, iso->role) && pool_fits(member, needs) &&
            (!best || pool_work(member) < pool_work(best)))
            best = member;
    return best;
}

void isolation_update(struct isolation *iso, bool suspects_wait, struct needs needs, uint64_t now) {
    struct member *held = iso->held;
    if (held && (!suspects_wait || held->state != MEMBER_READY ||
                 held->hold == PB__HOLDER__HOLD_OTHERS || !pool_fits(held, needs)))
        set_held(iso, held, false);
    if (!suspects_wait || iso->held) {
        iso->sought_at = 0;
        return;
    }
    if (!iso->sought_at)
        iso->sought_at = now;
    struct member *member = least_busy(iso, needs);
    if (member && (pool_work(member) == 0 || now - iso->sought_at >= iso->patience_ns)) {
        set_held(iso, member, true);
        iso->sought_at = 0;
    }
}

/* The member's answer to the hold also shows that it was not frozen before the trial. */
bool isolation_is_ready(const struct isolation *iso) {
    const struct member *m = iso->held;
    return m && m->hold == PB__HOLDER__HOLD_YOURS && !m->rests_until && pool_is_idle(m);
}

void isolation_forget(struct isolation *iso, const struct member *member) {
    if (iso->held == member)
        iso->held = NULL;
}
