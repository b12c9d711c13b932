/* Times a model's steps on a GPU, with dummy weights and no router: for profiling.
 *     time_steps FOLDER [deterministic] SEQUENCESxTOKENS+PAST ...
 * FOLDER needs only config.json. Run it from a bin folder, where it finds the CUDA backend. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "worker/runner.h"

enum { MAX_SEQS = 128, MAX_LEN = 10240, PAGES = MAX_LEN / KV_PAGE_TOKENS, BUDGET_MS = 100 };

static int32_t tokens[2 * MAX_LEN];
static uint32_t pages[KV_MAX_GROUPS * MAX_SEQS * PAGES];

static void make_seqs(struct step_seq *seqs, const struct runner_info *info, uint32_t n,
                      uint32_t n_new, uint32_t past) {
    static const struct sampling greedy = {.top_p = 1, .repetition_penalty = 1};
    size_t each = CEIL_DIV(past + n_new, KV_PAGE_TOKENS);
    for (uint32_t s = 0; s < n; s++) {
        uint32_t prompt = n_new == 1 ? past : past + n_new;
        seqs[s] = (struct step_seq){.slot = s,
                                    .n_past = past,
                                    .n_new = n_new,
                                    .n_prompt = prompt,
                                    .tokens = tokens + (size_t)s * 64,
                                    .next_position = prompt,
                                    .sample = true,
                                    .sampling = &greedy};
        for (uint32_t g = 0; g < info->kv.n_groups; g++)
            seqs[s].pages[g] = pages + (s * info->kv.n_groups + g) * each;
    }
}

/* The mean of steps that follow one another with no gap, after three to warm up. */
static enum status time_step(struct runner *r, const char *shape, struct error *err) {
    char *rest;
    uint32_t n = (uint32_t)strtoul(shape, &rest, 10);
    uint32_t n_new = *rest == 'x' ? (uint32_t)strtoul(rest + 1, &rest, 10) : 0;
    uint32_t past = (uint32_t)strtoul(rest, NULL, 10);
    const struct runner_info *info = runner_info(r);
    if (!n || !n_new || n > info->max_seqs || n * n_new > info->max_batched_tokens ||
        past + n_new > MAX_LEN)
        return error_set(err, ST_INVALID, "%s is no step that fits", shape);
    struct step_seq *seqs = xcalloc(n, sizeof *seqs);
    make_seqs(seqs, info, n, n_new, past);
    struct step step = {.seqs = seqs, .n_seqs = n};
    struct step_result result = {0};
    uint64_t start = 0, now = 0;
    int timed = -3;
    enum status status = ST_OK;
    runner_launch(r, &step);
    for (; status == ST_OK && (timed < 2 || clock_seconds(now - start) * 1e3 < BUDGET_MS);
         timed++) {
        runner_launch(r, &step);
        status = runner_collect(r, &result, err);
        now = clock_ns();
        start = timed < 0 ? now : start;
    }
    free(seqs);
    TRY(status);
    printf("  %s: %.3f ms", shape, clock_seconds(now - start) * 1e3 / timed);
    if (result.expert_blocks)
        printf(" (%u experts)", result.experts_touched / result.expert_blocks);
    return runner_collect(r, &result, err);
}

int main(int argc, char **argv) {
    struct error err;
    struct checkpoint ckpt;
    struct runner *r = NULL;
    bool deterministic = argc > 2 && strcmp(argv[2], "deterministic") == 0;
    struct device_options device = {
        .device = DEVICE_CUDA, .load_format = LOAD_DUMMY, .deterministic = deterministic};
    struct runner_config config = {
        .max_model_len = MAX_LEN, .max_seqs = MAX_SEQS, .gpu_share = 0.95};
    if (checkpoint_open(&ckpt, argc > 1 ? argv[1] : NULL, "main", &err) == ST_OK)
        r = runner_open(&ckpt, &device, &config, &err);
    for (size_t i = 0; r && i < COUNT_OF(tokens); i++)
        tokens[i] = (int32_t)(rng_at(1, i) % runner_info(r)->vocab_size);
    for (size_t i = 0; r && i < COUNT_OF(pages); i++)
        pages[i] = (uint32_t)(i % runner_info(r)->kv_pages);
    bool failed = !r;
    for (int i = 2 + deterministic; !failed && i < argc; i++)
        failed = time_step(r, argv[i], &err) != ST_OK;
    printf("\n");
    if (failed)
        fprintf(stderr, "%s\n", err.text);
    runner_close(r);
    checkpoint_close(&ckpt);
    return failed;
}
