#include "worker/graphs.h"

#include <stdlib.h>

#include "lib/base/mem.h"

enum {
    MAX_DECODE_SEQS = 512,
    /* A longer pass keeps the device busier than launching it keeps the host. */
    MAX_PROMPT_TOKENS = 1024,
    MAX_PROMPT_SEQS = 8,
    MAX_PROMPT_GRAPHS = 64, /* their memory is part of GPU_PROCESS_BYTES */
};

struct recording {
    struct step_size size;
    bool variant;
    struct graph *graph; /* NULL after the first run */
};

void graphs_fini(struct graphs *g) {
    free(g->recordings);
}

static bool pad_decodes(struct step_size *size, uint32_t most_seqs) {
    uint32_t n = size->n_seqs, grain = n <= 2 ? 1 : n <= 4 ? 4 : n <= 64 ? 8 : 32;
    if (n > MAX_DECODE_SEQS || size->n_readouts)
        return false;
    *size = decode_size(MIN(ROUND_UP(n, grain), most_seqs));
    return true;
}

static bool pad_prompts(struct step_size *size, uint32_t most_tokens, uint32_t most_seqs) {
    if (size->n_tokens > MAX_PROMPT_TOKENS || size->n_seqs > MAX_PROMPT_SEQS ||
        (size->n_samples && size->n_readouts))
        return false;
    uint32_t grain = size->n_tokens <= 192 ? 16 : size->n_tokens <= 512 ? 32 : 64, seqs = 1;
    uint32_t tokens = MIN(ROUND_UP(size->n_tokens, grain), most_tokens);
    while (seqs < size->n_seqs)
        seqs *= 2;
    seqs = MIN(seqs, most_seqs);
    *size = (struct step_size){
        tokens, seqs, 0, MAX(tokens, 2), size->n_samples ? seqs : 0, size->n_readouts ? seqs : 0};
    return true;
}

bool graphs_pad(const struct graphs *g, struct step_size *size, uint32_t most_tokens,
                uint32_t most_seqs) {
    if (!g->on_gpu)
        return false;
    if (size->n_single == size->n_seqs)
        return !g->eager && pad_decodes(size, most_seqs);
    return size->n_single == 0 && pad_prompts(size, most_tokens, most_seqs) && !g->eager;
}

static struct recording *find(const struct graphs *g, struct step_size size, bool variant) {
    for (size_t i = 0; i < g->count; i++)
        if (g->recordings[i].variant == variant &&
            memcmp(&g->recordings[i].size, &size, sizeof size) == 0)
            return &g->recordings[i];
    return NULL;
}

void graphs_run(struct graphs *g, struct device *d, struct step_size size, bool variant,
                void (*queue)(const void *context), const void *context) {
    struct recording *known = find(g, size, variant);
    if (!known) {
        g->recordings = xgrow(g->recordings, &g->capacity, g->count + 1, sizeof *g->recordings);
        g->recordings[g->count++] = (struct recording){size, variant, NULL};
    } else if (!known->graph && (size.n_single || g->n_prompts < MAX_PROMPT_GRAPHS)) {
        g->n_prompts += !size.n_single;
        d->op->record_begin(d);
        queue(context);
        known->graph = d->op->record_end(d);
    }
    if (known && known->graph)
        d->op->replay(d, known->graph);
    else
        queue(context);
}
