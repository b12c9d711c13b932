#include "worker/engine.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"
#include "worker/holds.h"
#include "worker/outbox.h"
#include "worker/scheduler.h"

struct engine {
    struct runner *runner;
    struct member *member;
    struct sched *sched;
    struct outbox *outbox;
    struct holds *holds;
    const char *logits_dir;
    Pb__Load reported;
};

static void append_logits(const struct engine *e, const char *trace_id, const float *logits) {
    char *path = xasprintf("%s/%s.f32", e->logits_dir, trace_id);
    /* The id comes from a client. */
    for (char *c = path + strlen(e->logits_dir) + 1; *c; c++)
        if (!isalnum((unsigned char)*c) && *c != '-' && *c != '.')
            *c = '_';
    size_t n = runner_info(e->runner)->vocab_size;
    FILE *file = fopen(path, "abe");
    bool written = file && fwrite(logits, sizeof *logits, n, file) == n;
    if ((file && fclose(file) != 0) || !written)
        log_warning("cannot write %s: %s", path, strerror(errno));
    free(path);
}

static void on_output(void *context, const struct seq_id *id, const Pb__Output *output,
                      const float *logits) {
    struct engine *e = context;
    if (logits && e->logits_dir)
        append_logits(e, id->trace_id, logits);
    if (*output->reason)
        log_warning("request %s: %s", id->trace_id, output->reason);
    outbox_add(e->outbox, id->link, output);
}

static void on_want_rows(void *context, const struct seq_id *id, const Pb__WantRows *want) {
    (void)context;
    struct error err;
    link_send(id->link, LINK_MESSAGE_OF(WANT_ROWS, want_rows, (Pb__WantRows *)want), &err);
}

/* Sends what the routers have not heard. The count of pages can wait for a step in flight. */
static void report(struct engine *e) {
    Pb__Load load = sched_load(e->sched);
    const Pb__Load *last = &e->reported;
    bool news = load.running != last->running || load.waiting != last->waiting ||
                load.steps != last->steps ||
                (load.kv_pages_used != last->kv_pages_used && !sched_in_flight(e->sched));
    if (outbox_flush(e->outbox, &load))
        member_note_load(e->member, &load);
    else if (news)
        member_send_load(e->member, &load);
    else
        return;
    e->reported = load;
}

static void take_message(struct engine *e, struct link *link, Pb__Message *message) {
    switch (message->body_case) {
    case PB__MESSAGE__BODY_SUBMIT:
        log_info("request %s: %zu tokens, %zu tiles", message->submit->trace_id,
                 message->submit->n_tokens, message->submit->n_spans);
        sched_drain(e->sched, member_draining(e->member));
        sched_submit(e->sched, link, message->submit, clock_ns());
        if (message->submit->conversation && !member_draining(e->member))
            holds_add(e->holds, message->submit->conversation);
        break;
    case PB__MESSAGE__BODY_VOCABULARY:
        sched_vocabulary(e->sched, link, message->vocabulary);
        break;
    case PB__MESSAGE__BODY_ROWS:
        sched_rows(e->sched, link, message->rows, clock_ns());
        break;
    case PB__MESSAGE__BODY_PAUSE:
        sched_pause(e->sched, link, message->pause, clock_ns());
        break;
    case PB__MESSAGE__BODY_CANCEL:
        sched_cancel(e->sched, link, message->cancel->key);
        break;
    default:
        break;
    }
}

static void take_event(struct engine *e, struct link_event *event) {
    holds_note_link(e->holds, event);
    if (event->kind == LINK_MESSAGE) {
        take_message(e, event->link, event->message);
    } else if (event->kind == LINK_CLOSED) {
        sched_cancel_link(e->sched, event->link);
        report(e); /* the outbox must not outlive the link */
    }
    link_event_free(event);
}

static bool step_is_done(void *context) {
    struct engine *e = context;
    return runner_ready(e->runner);
}

/* Waits for messages, a finished step or the time `wake`, and takes in whatever there is. */
static enum status catch_up(struct engine *e, uint64_t wake, struct error *err) {
    struct link_event *event =
        member_next_unless(e->member, wake, sched_in_flight(e->sched) ? step_is_done : NULL, e);
    for (; event; event = member_next(e->member, 0))
        take_event(e, event);
    while (sched_in_flight(e->sched) && runner_ready(e->runner)) {
        struct step_result result;
        TRY(runner_collect(e->runner, &result, err));
        member_note_progress(e->member);
        sched_commit(e->sched, &result, clock_ns());
        report(e);
    }
    return ST_OK;
}

static enum status serve(struct engine *e, struct error *err) {
    for (;;) {
        if (sched_masks_due(e->sched)) {
            sched_write_masks(e->sched, runner_masks(e->runner));
            runner_sample(e->runner);
        }
        uint64_t wake;
        const struct step *step = sched_plan(e->sched, clock_ns(), &wake);
        report(e); /* first, because a CPU stays in the launch for the whole step */
        if (step)
            runner_launch(e->runner, step);
        else if (member_leaving(e->member) && e->reported.running + e->reported.waiting == 0)
            return ST_OK;
        TRY(catch_up(e, step ? 0 : wake, err));
    }
}

enum status engine_run(struct runner *runner, struct member *member,
                       const struct worker_options *options, struct error *err) {
    struct sched_config config = {.model = *runner_info(runner),
                                  .row_bytes = (uint64_t)options->max_embedding_bytes,
                                  .max_queued = (uint32_t)options->max_queued_seqs,
                                  .max_queued_bytes = (uint64_t)options->max_queued_bytes,
                                  .stall_ns = (uint64_t)(options->stall_timeout * 1e9)};
    struct engine e = {.runner = runner,
                       .member = member,
                       .outbox = outbox_new(config.model.max_seqs),
                       .holds = holds_new(),
                       .logits_dir = options->logits_dir,
                       .reported = PB__LOAD__INIT};
    e.sched = sched_new(&config, &(struct sched_sink){on_output, on_want_rows, &e});
    enum status status = serve(&e, err);
    sched_free(e.sched);
    outbox_free(e.outbox);
    holds_free(e.holds);
    return status;
}
