#include "worker/state_memory.h"

void state_memory_plan(struct state_memory *s, const struct model *m, struct runner_info *info) {
    size_t value = dtype_size(m->dev->act);
    s->dev = m->dev;
    s->kv_width = m->heads.kv * m->heads.dim;
    s->channels = deltanet_channels(&m->recurrence);
    s->pages =
        (struct blocks){.layers = 2 * kv_plan_layers(m->window, m->n_caches, &info->kv, s->places),
                        .bytes = info->bidirectional ? 0 : value * KV_PAGE_TOKENS * s->kv_width};
    s->states = (struct blocks){.layers = m->n_recurrent,
                                .bytes = sizeof(float) * m->recurrence.v_heads * DELTANET_DIM *
                                         DELTANET_DIM};
    s->recent =
        (struct blocks){.layers = m->n_recurrent, .bytes = value * DELTANET_TAPS * s->channels};
}

uint64_t state_memory_page_bytes(const struct state_memory *s) {
    return s->pages.layers * s->pages.bytes;
}

uint64_t state_memory_slot_bytes(const struct state_memory *s) {
    return s->states.layers * (s->states.bytes + s->recent.bytes);
}

static void reserve(struct device *d, struct blocks *b, uint32_t count) {
    b->count = count;
    b->data = device_alloc(d, b->bytes * b->layers * count);
}

void state_memory_reserve(struct state_memory *s, const struct runner_info *info) {
    reserve(s->dev, &s->pages, info->kv_pages);
    reserve(s->dev, &s->states, info->max_seqs + info->n_snapshots);
    reserve(s->dev, &s->recent, info->max_seqs + info->n_snapshots);
}

static struct blocks layer_of(struct blocks b, uint32_t layer) {
    b.data = (char *)b.data + b.bytes * b.count * layer;
    b.layers = 1;
    return b;
}

struct layer_cache state_memory_cache(const struct state_memory *s, uint32_t index) {
    if (!s->pages.bytes)
        return (struct layer_cache){0};
    uint32_t plane = s->places[index].plane;
    struct tensor k = {layer_of(s->pages, 2 * plane).data, s->dev->act,
                       s->pages.count * KV_PAGE_TOKENS, s->kv_width, .stride = s->kv_width};
    struct tensor v = k;
    v.data = layer_of(s->pages, 2 * plane + 1).data;
    return (struct layer_cache){.k = k, .v = v};
}

struct layer_state state_memory_recurrent(const struct state_memory *s, uint32_t index) {
    return (struct layer_state){layer_of(s->states, index), layer_of(s->recent, index)};
}
