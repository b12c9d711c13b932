#include "lib/text/template.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/text/jinja/syntax.h"

#define COMPILE_BYTES ((size_t)64 << 20)
#define LONGEST_TEXT ((size_t)INT32_MAX)
/* A rendering frees nothing until it ends, and a message is copied a few times on its way out. */
#define RENDER_BYTES(max_bytes) (((size_t)256 << 20) + 8 * (max_bytes))
#define RENDER_STEPS 100000000

struct chat_template {
    struct job job; /* whose arena holds the program */
    struct span source;
    struct program program;
};

static void compile(void *context) {
    struct chat_template *tpl = context;
    program_parse(&tpl->program, &tpl->job, tpl->source);
}

struct chat_template *template_compile(const char *source, size_t len, struct error *err) {
    size_t valid = utf8_valid_prefix(source, len);
    if (valid < len) {
        error_set(err, ST_INVALID, "the chat template is not UTF-8 at byte %zu", valid);
        return NULL;
    }
    struct chat_template *tpl = xcalloc(1, sizeof *tpl);
    tpl->job.err = err;
    tpl->job.budget = COMPILE_BYTES;
    tpl->source = (struct span){.text = source, .len = len};
    if (job_run(&tpl->job, compile, tpl) == ST_OK)
        return tpl;
    template_free(tpl);
    return NULL;
}

void template_free(struct chat_template *tpl) {
    if (tpl)
        job_free(&tpl->job);
    free(tpl);
}

struct rendering {
    struct vm vm;
    const struct program *program;
    const struct template_input *in;
};

static void render(void *context) {
    struct rendering *r = context;
    size_t start = vm_here(&r->vm);
    program_run(r->program, &r->vm, r->in->own, r->in->user);
    vm_check_length(&r->vm, start);
    vm_puts(&r->vm, ""); /* so that even an empty text has its NUL */
}

enum status template_render(const struct chat_template *tpl, const struct template_input *in,
                            struct marked *out, struct error *err) {
    size_t max_bytes = MIN(in->max_bytes, LONGEST_TEXT);
    struct rendering r = {.program = &tpl->program, .in = in};
    r.vm = (struct vm){.job = {.err = err, .budget = RENDER_BYTES(max_bytes), .line = 1},
                       .out = out,
                       .max_bytes = max_bytes,
                       .steps_left = RENDER_STEPS};
    enum status status = job_run(&r.vm.job, render, &r);
    job_free(&r.vm.job);
    return status;
}
