#include "worker/kv_plan.h"

#include "lib/base/macros.h"

static uint32_t groups_for(const uint32_t counts[2], uint32_t planes) {
    return CEIL_DIV(counts[0], planes) + CEIL_DIV(counts[1], planes);
}

uint32_t kv_plan_layers(const uint32_t *windows, uint32_t n_layers, struct kv_layout *layout,
                        struct kv_place *places) {
    uint32_t counts[2] = {0};
    for (uint32_t i = 0; i < n_layers; i++)
        counts[windows[i] != 0]++;
    /* The fewest unused planes, and then the fewest groups. */
    uint32_t planes = n_layers;
    for (uint32_t p = n_layers; p > 0 && groups_for(counts, p) <= KV_MAX_GROUPS; p--)
        if (groups_for(counts, p) * p < groups_for(counts, planes) * planes)
            planes = p;

    *layout = (struct kv_layout){0};
    struct kv_place next[2] = {{0}};
    for (uint32_t i = 0; i < n_layers; i++) {
        struct kv_place *place = &next[windows[i] != 0];
        if (place->plane == 0) {
            place->group = layout->n_groups++;
            layout->window[place->group] = windows[i];
        }
        places[i] = *place;
        place->plane = place->plane + 1 == planes ? 0 : place->plane + 1;
    }
    return planes;
}

uint64_t kv_plan_pages(const struct kv_layout *layout, uint32_t len, uint32_t chunk) {
    uint64_t pages = 0, whole = CEIL_DIV((uint64_t)len, KV_PAGE_TOKENS);
    for (uint32_t g = 0; g < layout->n_groups; g++) {
        /* One more, since the tokens in use need not start at a page's edge. */
        uint64_t moving = CEIL_DIV((uint64_t)layout->window[g] + chunk, KV_PAGE_TOKENS) + 1;
        pages += layout->window[g] ? MIN(whole, moving) : whole;
    }
    return pages;
}

uint32_t kv_plan_longest(const struct kv_layout *layout, uint64_t pages, uint32_t chunk,
                         uint32_t limit) {
    uint32_t fits = 0;
    while (fits < limit) {
        uint32_t len = limit - (limit - fits) / 2;
        if (kv_plan_pages(layout, len, chunk) <= pages)
            fits = len;
        else
            limit = len - 1;
    }
    return fits;
}
