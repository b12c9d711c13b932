#include <stdlib.h>

#include "lib/base/mem.h"
#include "router/api/request.h"

static struct branch *add_branch(struct request *r) {
    r->branches = xgrow(r->branches, &r->branches_capacity, r->n_branches + 1, sizeof *r->branches);
    struct branch *b = &r->branches[r->n_branches++];
    *b = (struct branch){.prompt = r->prompt,
                         .settings = r->settings,
                         .sampling = r->sampling,
                         .answer = answer_copy(&r->answer)};
    return b;
}

void request_branch_choices(struct request *r) {
    request_name_content(r);
    for (uint32_t i = 0; i < r->n_choices; i++)
        add_branch(r)->sampling.seed += i;
}

struct branch *request_branch_off(struct request *r) {
    if (r->n_branches == 0)
        request_name_content(r);
    struct branch *b = add_branch(r);
    b->owns_prompt = true;
    b->settings.n_marks = 0;
    r->prompt = (struct prompt){0};
    return b;
}

void request_free_branches(struct request *r) {
    for (uint32_t i = 0; i < r->n_branches; i++) {
        answer_free(&r->branches[i].answer);
        if (r->branches[i].owns_prompt)
            prompt_free(&r->branches[i].prompt);
    }
    free(r->branches);
}

struct usage request_usage(const struct request *r) {
    struct usage usage = {0};
    for (uint32_t i = 0; i < r->n_branches; i++) {
        const struct branch *b = &r->branches[i];
        usage.output_tokens += b->answer.n_tokens;
        usage.reasoning_tokens += b->answer.n_reasoning_tokens;
        if (i > 0 && !b->owns_prompt)
            continue;
        usage.prompt_tokens += b->prompt.n_tokens;
        usage.cached_tokens += b->cached_tokens;
        usage.cached_tiles += b->cached_tiles;
    }
    return usage;
}
