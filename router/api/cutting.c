#include "router/api/cutting.h"

#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/mem.h"

struct cutting {
    struct task task;
    struct api *api;
    const struct request *request;
    const struct prompt *prompt;
    uint32_t picture;
    struct cut *cut;
    void (*done)(void *context);
    void *context;
    enum status status;
    struct error error;
    struct cut_tile tiles[];
};

static void cut_picture(struct task *task) {
    struct cutting *t = (struct cutting *)task;
    const struct request *r = t->request;
    const struct prompt_picture *picture = &t->prompt->pictures[t->picture];
    struct image *images = xcalloc(picture->n_spans, sizeof *images);
    t->status = tiling_cut(&picture->tiling, r->images[t->picture], images, &t->error);
    if (t->status != ST_OK)
        error_prefix(&t->error, "image %u", t->picture + 1);
    for (uint32_t i = 0; t->status == ST_OK && i < picture->n_spans; i++) {
        t->tiles[i] = (struct cut_tile){.image = images[i]};
        if (r->service->options->embedding_cache_bytes)
            t->tiles[i].key = request_name_tile(r, &images[i]);
    }
    free(images);
}

static void on_picture_cut(struct task *task) {
    struct cutting *t = (struct cutting *)task;
    dispatch_cut_done(t->api->dispatch, t->cut, t->status == ST_OK ? t->tiles : NULL, &t->error,
                      clock_ns());
    t->done(t->context);
    free(t);
}

void cutting_start(struct api *api, const struct request *r, const struct prompt *prompt,
                   uint32_t picture, struct cut *cut, void (*done)(void *context), void *context) {
    struct cutting *t = xmalloc(sizeof *t + prompt->pictures[picture].n_spans * sizeof *t->tiles);
    *t = (struct cutting){.task = {.run = cut_picture, .finish = on_picture_cut},
                          .api = api,
                          .request = r,
                          .prompt = prompt,
                          .picture = picture,
                          .cut = cut,
                          .done = done,
                          .context = context};
    task_pool_add(api->cutters, &t->task);
}
