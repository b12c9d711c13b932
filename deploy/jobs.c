#include "deploy/jobs.h"

#include <inttypes.h>
#include <stdlib.h>

#include "deploy/child.h"
#include "deploy/gpus.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

static enum status size_encoder(uint64_t *bytes, struct error *err) {
    struct buf out = {0};
    enum status status =
        child_run((char *[]){"tessera-encoder", "--print-gpu-bytes", NULL}, &out, err);
    char *text = buf_take(&out), *end;
    *bytes = strtoull(text, &end, 10);
    if (status == ST_OK && end == text)
        status = error_set(err, ST_INTERNAL, "tessera-encoder gave '%s' as its size", text);
    free(text);
    return status;
}

static enum status count_members(const struct serve_options *o, struct placement_request *r,
                                 struct error *err) {
    if (card_list_parse(o->encoder_gpus, &r->encoder_cards, err) != ST_OK)
        return error_prefix(err, "--encoder-gpus");
    if (card_list_parse(o->worker_gpus, &r->worker_cards, err) != ST_OK)
        return error_prefix(err, "--worker-gpus");
    size_t listed_workers = CEIL_DIV(r->worker_cards.n, r->ranks);
    r->workers = o->workers >= 0 ? (size_t)o->workers : MAX(listed_workers, 1);
    r->encoders = o->encoders >= 0 ? (size_t)o->encoders : MAX(r->encoder_cards.n, 1);
    if (MAX(r->workers, r->encoders) > MAX_POOL)
        return error_set(err, ST_INVALID, "--%s-gpus: a pool has at most %d members",
                         r->workers > MAX_POOL ? "worker" : "encoder", MAX_POOL);
    TRY(size_encoder(&r->encoder_bytes, err));
    if (r->encoder_bytes == 0)
        r->encoders = r->encoder_cards.n = 0;
    else if (r->encoders == 0)
        return error_set(err, ST_INVALID, "--encoders: %s takes pictures and needs at least one",
                         o->common.model);
    if (o->member.admin_port + (int64_t)(r->encoders + r->workers) > UINT16_MAX + 1)
        return error_set(err, ST_INVALID, "--admin-port: %zu members need as many ports from it on",
                         r->encoders + r->workers);
    return ST_OK;
}

enum status jobs_lay_out(const struct serve_options *o, struct layout *out, struct error *err) {
    if (o->device.gpus)
        return error_set(err, ST_INVALID,
                         "--gpus is for one member; give --worker-gpus or --encoder-gpus, or set "
                         "CUDA_VISIBLE_DEVICES");
    struct placement_request *r = &out->request;
    *r = (struct placement_request){.ranks = (size_t)o->worker.tensor_parallel_size,
                                    .share = o->worker.gpu_memory_utilization,
                                    .reserved = (uint64_t)o->worker.gpu_memory_reserved};
    TRY(count_members(o, r, err));
    if (o->device.device == DEVICE_CPU)
        return ST_OK;
    TRY(gpus_find(r, err));
    bool wanted = r->n_cards || r->encoder_cards.n || r->worker_cards.n;
    return wanted ? placement_plan(r, &out->placement, err) : ST_OK;
}

static void add(struct job *job, char *argument) {
    char **next = job->argv;
    while (*next)
        next++;
    *next = argument;
}

static void place_encoder(struct job *job, const struct layout *l, size_t index) {
    int card = l->placement.encoder_cards.cards[index];
    add(job, xasprintf("--gpus=%d", card));
    log_info("%s: %.1f GiB of GPU %d", job->member_id, (double)l->request.encoder_bytes / 0x1p30,
             card);
}

static void place_worker(struct job *job, const struct layout *l, size_t index) {
    const uint8_t *cards = &l->placement.worker_cards.cards[index * l->request.ranks];
    const struct worker_budget *budget = &l->placement.budgets[index];
    struct buf list = {0};
    uint64_t smallest = UINT64_MAX;
    for (size_t rank = 0; rank < l->request.ranks; rank++) {
        buf_printf(&list, "%s%d", rank ? "," : "", cards[rank]);
        smallest = MIN(smallest, l->request.card_bytes[cards[rank]]);
    }
    add(job, xasprintf("--gpus=%s", list.data));
    add(job, xasprintf("--gpu-memory-utilization=%.9g", budget->share));
    add(job, xasprintf("--gpu-memory-reserved=%" PRIu64, budget->reserved));
    log_info("%s: %.1f GiB of %s %s", job->member_id,
             (budget->share * (double)smallest - (double)budget->reserved) / 0x1p30,
             l->request.ranks > 1 ? "each of GPUs" : "GPU", list.data);
    buf_free(&list);
}

static struct job member_job(const struct serve_options *o, const char *role, size_t index) {
    const char *prefix = o->worker.member_id;
    char *id = xasprintf("%s%s%s-%zu", prefix ? prefix : "", prefix ? "-" : "", role, index);
    return (struct job){role, id, {xasprintf("tessera-%s", role), xasprintf("--member-id=%s", id)}};
}

struct job *jobs_new(const struct serve_options *o, const struct layout *l, const char *dir,
                     const char *url_file, size_t *count) {
    const struct placement_request *r = &l->request;
    *count = 1 + r->encoders + r->workers;
    struct job *jobs = xcalloc(*count, sizeof *jobs);
    /* --router is for others to join at. Our own members need no secret and no certificate. */
    const char *others = o->common.router;
    jobs[0] = (struct job){"router", .argv = {xstrdup("tessera-router")}};
    add(jobs, xasprintf("--url-file=%s", url_file));
    add(jobs,
        xasprintf("--router=ipc://%s/router%s%s", dir, others ? "," : "", others ? others : ""));
    for (size_t i = 0; i + 1 < *count; i++) {
        bool encoder = i < r->encoders;
        size_t index = encoder ? i : i - r->encoders;
        struct job *job = &jobs[i + 1];
        *job = member_job(o, encoder ? "encoder" : "worker", index);
        add(job, xasprintf("--router=ipc://%s/router", dir));
        if (o->member.admin_port)
            add(job, xasprintf("--admin-port=%" PRId64, o->member.admin_port + (int64_t)i));
        if (r->n_cards)
            (encoder ? place_encoder : place_worker)(job, l, index);
    }
    return jobs;
}

void jobs_free(struct job *jobs, size_t count) {
    for (size_t i = 0; i < count; i++) {
        for (char **argument = jobs[i].argv; *argument; argument++)
            free(*argument);
        free(jobs[i].member_id);
    }
    free(jobs);
}
