/* An encoder or a worker with no model, which speaks the real link and takes a fixed time, or none.
 * It measures the router, and can be told what to say, or to die of a request. */
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/json.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "proto/member.h"

enum { BATCH_TILES = 16, EXIT_POISONED = 3 };
enum role { ENCODER, WORKER };

struct options {
    enum role role;
    const char *fingerprint, *script;
    int64_t row_width, tile_rows, tile_patches, max_num_seqs, token, deadly_token;
    double service_time;
};

#define AT(field) offsetof(struct options, field)

static const struct flag flags[] = {
    {"role", FLAG_CHOICE, AT(role), "encoder|worker", "worker", .help = "what to stand in for"},
    {"fingerprint", FLAG_STRING, AT(fingerprint), "HEX", "", .help = "that of the router's model"},
    {"service-time", FLAG_REAL, AT(service_time), "SECONDS", "0",
     .help = "of a tile at an encoder, or of a step at a worker", .max = 10},
    {"row-width", FLAG_INT, AT(row_width), "N", "4096", .help = "bfloat16 values in a row",
     .min = 1, .max = 1 << 16},
    {"tile-rows", FLAG_INT, AT(tile_rows), "N", "256", .help = "rows for each tile", .min = 1,
     .max = 4096},
    {"tile-patches", FLAG_INT, AT(tile_patches), "N", "1024", .help = "patches in each tile",
     .min = 1, .max = 1 << 16},
    {"max-num-seqs", FLAG_INT, AT(max_num_seqs), "N", "1024", .help = "tokens in a step", .min = 1,
     .max = 1 << 16},
    {"token", FLAG_INT, AT(token), "ID", "0", .help = "every answer repeats it", .max = INT32_MAX},
    {"script", FLAG_STRING, AT(script), "FILE", NULL,
     .help = "JSON lists of ids, read for each request; its seed picks the one to answer with"},
    {"deadly-token", FLAG_INT, AT(deadly_token), "ID", "-1",
     .help = "die in the step of a prompt that begins with it", .min = -1, .max = INT32_MAX},
    {0},
};

/* A batch or a sequence. */
struct work {
    TAILQ_ENTRY(work) entry;
    struct link *link;
    Pb__Key key;        /* a batch has its number as the request */
    uint32_t done, all; /* tokens, or tiles */
    uint64_t rows_missing;
    bool paused, deadly;
    json_t *script; /* its tokens, of which the last stops it; or NULL */
    Pb__Output output;
};

struct stand_in {
    struct options o;
    struct member *member;
    TAILQ_HEAD(, work) queue;
    uint64_t n_queued; /* sequences, or tiles */
    uint64_t due;      /* of the tile or step in progress; 0 if there is none */
    Pb__Load load;
    uint8_t *rows;
    Pb__Output **outputs;
};

static void send_to(struct link *link, const Pb__Message *message) {
    struct error err;
    if (link_send(link, message, &err) != ST_OK)
        link_close(link, err.text);
}

static struct work *add(struct stand_in *s, struct work work) {
    struct work *copy = xmemdup(&work, sizeof work);
    TAILQ_INSERT_TAIL(&s->queue, copy, entry);
    s->n_queued += s->o.role == ENCODER ? work.all : 1;
    return copy;
}

static void drop(struct stand_in *s, struct work *work) {
    s->n_queued -= s->o.role == ENCODER ? work->all - work->done : 1;
    TAILQ_REMOVE(&s->queue, work, entry);
    json_decref(work->script);
    free(work);
}

static struct work *find(struct stand_in *s, const struct link *link, const Pb__Key *key) {
    struct work *work;
    TAILQ_FOREACH(work, &s->queue, entry)
        if (work->link == link && work->key.request == key->request &&
            work->key.attempt == key->attempt)
            break;
    return work;
}

static void take_submit(struct stand_in *s, struct link *link, const Pb__Submit *submit) {
    struct work *work = add(s, (struct work){.link = link,
                                             .key = *submit->key,
                                             .done = submit->n_tokens - submit->prompt_len,
                                             .all = submit->max_tokens,
                                             .deadly = submit->tokens[0] == s->o.deadly_token});
    json_t *scripts = s->o.script ? json_load_file(s->o.script, 0, NULL) : NULL;
    if (json_array_size(scripts))
        work->script =
            json_incref(json_array_get(scripts, submit->sampling->seed % json_array_size(scripts)));
    json_decref(scripts);
    Pb__WantRows want = PB__WANT_ROWS__INIT;
    want.key = &work->key;
    want.spans = xcalloc(submit->n_spans, sizeof *want.spans);
    for (uint32_t i = 0; i < submit->n_spans; i++) {
        want.spans[want.n_spans++] = i;
        work->rows_missing += submit->spans[i]->rows;
    }
    if (want.n_spans)
        send_to(link, LINK_MESSAGE_OF(WANT_ROWS, want_rows, &want));
    free(want.spans);
}

static void take_message(struct stand_in *s, struct link *link, const Pb__Message *m) {
    struct work *work;
    if (m->body_case == PB__MESSAGE__BODY_ENCODE_BATCH)
        add(s, (struct work){.link = link,
                             .key.request = m->encode_batch->batch,
                             .all = (uint32_t)m->encode_batch->n_tiles});
    else if (m->body_case == PB__MESSAGE__BODY_SUBMIT)
        take_submit(s, link, m->submit);
    else if (m->body_case == PB__MESSAGE__BODY_ROWS && (work = find(s, link, m->rows->key)))
        work->rows_missing -= m->rows->rows.len / (2 * s->o.row_width);
    else if (m->body_case == PB__MESSAGE__BODY_PAUSE && (work = find(s, link, m->pause->key)))
        work->paused = m->pause->paused;
    else if (m->body_case == PB__MESSAGE__BODY_CANCEL && (work = find(s, link, m->cancel->key)))
        drop(s, work);
}

static void take_event(struct stand_in *s, struct link_event *event) {
    if (event->kind == LINK_MESSAGE)
        take_message(s, event->link, event->message);
    for (struct work *work = TAILQ_FIRST(&s->queue), *next; work && event->kind == LINK_CLOSED;
         work = next) {
        next = TAILQ_NEXT(work, entry);
        if (work->link == event->link)
            drop(s, work);
    }
    link_event_free(event);
}

static Pb__Load *current_load(struct stand_in *s) {
    s->load.running = (uint32_t)MIN(s->n_queued, (uint64_t)s->o.max_num_seqs);
    s->load.waiting = (uint32_t)s->n_queued - s->load.running;
    s->load.backlog = s->o.role == ENCODER ? s->n_queued * s->o.tile_patches : 0;
    return &s->load;
}

static void encode_tile(struct stand_in *s) {
    struct work *batch = TAILQ_FIRST(&s->queue);
    Pb__EncodedTile tile = PB__ENCODED_TILE__INIT;
    tile.batch = batch->key.request;
    tile.tile = batch->done++;
    tile.type = PB__ROW_TYPE__ROW_BF16;
    size_t row_bytes = 2 * s->o.row_width, most = link_piece_rows(row_bytes);
    for (size_t rows = s->o.tile_rows; tile.first_row < rows; tile.first_row += most) {
        tile.rows = (ProtobufCBinaryData){MIN(most, rows - tile.first_row) * row_bytes, s->rows};
        send_to(batch->link, LINK_MESSAGE_OF(ENCODED_TILE, encoded_tile, &tile));
    }
    s->load.done += s->o.tile_patches;
    s->n_queued--;
    if (batch->done == batch->all)
        drop(s, batch);
}

static bool is_runnable(const struct work *work) {
    return !work->paused && !work->rows_missing;
}

static struct work *work_of(Pb__Output *output) {
    return (struct work *)((char *)output - offsetof(struct work, output));
}

/* Sends the first output's router all of its outputs, and returns how many others there are. */
static size_t send_step(struct stand_in *s, Pb__Output **outputs, size_t count) {
    struct link *link = work_of(outputs[0])->link;
    size_t others = count;
    for (size_t i = count; i-- > 0;) {
        Pb__Output *output = outputs[i];
        if (work_of(output)->link == link) {
            outputs[i] = outputs[--others];
            outputs[others] = output;
        }
    }
    Pb__Step step = PB__STEP__INIT;
    step.outputs = outputs + others;
    step.n_outputs = count - others;
    step.load = current_load(s);
    send_to(link, LINK_MESSAGE_OF(STEP, step, &step));
    for (size_t i = others; i < count; i++)
        if (outputs[i]->finish)
            drop(s, work_of(outputs[i]));
    return others;
}

static void run_step(struct stand_in *s) {
    size_t count = 0;
    for (struct work *work = TAILQ_FIRST(&s->queue); work && count < (size_t)s->o.max_num_seqs;
         work = TAILQ_NEXT(work, entry)) {
        if (!is_runnable(work))
            continue;
        if (work->deadly)
            _exit(EXIT_POISONED);
        Pb__Output *output = s->outputs[count++] = &work->output;
        pb__output__init(output);
        output->key = &work->key;
        output->has_token = true;
        output->token = (uint32_t)s->o.token;
        output->index = work->done++;
        output->finish = work->done == work->all ? PB__FINISH__FINISH_LENGTH : 0;
        if (work->script)
            output->token =
                (uint32_t)json_integer_value(json_array_get(work->script, output->index));
        if (work->done == json_array_size(work->script))
            output->finish = PB__FINISH__FINISH_STOP;
    }
    s->load.done += count;
    while (count)
        count = send_step(s, s->outputs, count);
}

static bool has_runnable(const struct stand_in *s) {
    const struct work *work;
    TAILQ_FOREACH(work, &s->queue, entry)
        if (is_runnable(work))
            break;
    return work != NULL;
}

/* Each service begins when the last was due, so that a late wake-up costs no throughput. */
static void serve(struct stand_in *s) {
    uint64_t service_ns = (uint64_t)(s->o.service_time * 1e9);
    while (!member_leaving(s->member) || s->n_queued) {
        uint64_t deadline = s->due ? s->due : MAILBOX_FOREVER;
        for (struct link_event *event; (event = member_next(s->member, deadline)); deadline = 0)
            take_event(s, event);
        uint64_t now = clock_ns();
        if (!s->due)
            s->due = now + service_ns;
        if (now >= s->due && has_runnable(s)) {
            s->load.steps++;
            s->load.busy_us += service_ns / NS_PER_US;
            s->due += service_ns;
            (s->o.role == ENCODER ? encode_tile : run_step)(s);
        }
        if (!has_runnable(s))
            s->due = 0;
        if (s->n_queued != s->load.running + s->load.waiting)
            member_send_load(s->member, current_load(s));
    }
}

int main(int argc, char **argv) {
    struct stand_in s = {.load = PB__LOAD__INIT};
    struct common_options common = {0};
    const struct flag_group groups[] = {{"Cluster", common_flags, &common},
                                        {"Stand-in", flags, &s.o}};
    flags_parse_or_exit(&(struct command){.name = "stand_in",
                                          .summary = "Answers a router without a model.",
                                          .groups = groups,
                                          .n_groups = COUNT_OF(groups)},
                        argc, argv);
    log_init("stand-in", common.log_level);
    TAILQ_INIT(&s.queue);
    Pb__Hello hello = PB__HELLO__INIT;
    hello.role = s.o.role == ENCODER ? PB__ROLE__ROLE_ENCODER : PB__ROLE__ROLE_WORKER;
    hello.id = NULL;
    hello.device = "none";
    hello.fingerprint = (char *)s.o.fingerprint;
    hello.row_width = (uint32_t)s.o.row_width;
    hello.max_batch_patches = BATCH_TILES * (uint32_t)s.o.tile_patches;
    hello.batch_slots = 2;
    hello.max_model_len = 1 << 16;
    hello.abilities = s.o.script ? PB__ABILITY__ABILITY_GRAMMAR : 0;
    hello.max_num_seqs = (uint32_t)s.o.max_num_seqs;

    struct error err = {0};
    const struct member_options member = {.drain_timeout = 30};
    if ((s.member = member_open(&common, &member, &err))) {
        s.rows = xcalloc(s.o.tile_rows, 2 * s.o.row_width);
        s.outputs = xcalloc(s.o.max_num_seqs, sizeof(Pb__Output *));
        member_join(s.member, &hello, NULL, NULL);
        serve(&s);
        member_leave(s.member, ST_OK, &err);
        free(s.rows);
        free(s.outputs);
    }
    if (err.code != ST_OK)
        log_error("%s", err.text);
    return err.code != ST_OK;
}
