#include "lib/text/jinja/job.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"

enum { BLOCK_BYTES = 32 << 10, MAX_DEPTH = 400 };

struct block {
    struct block *older;
    char bytes[];
};

enum status job_run(struct job *job, void (*work)(void *context), void *context) {
    if (setjmp(job->way_out))
        return job->err->code;
    work(context);
    return ST_OK;
}

void job_free(struct job *job) {
    while (job->blocks) {
        struct block *older = job->blocks->older;
        free(job->blocks);
        job->blocks = older;
    }
}

void job_abandon(struct job *job) {
    longjmp(job->way_out, 1);
}

void job_fail(struct job *job, enum status code, const char *fmt, ...) {
    char text[sizeof job->err->text];
    va_list args;
    va_start(args, fmt);
    vsnprintf(text, sizeof text, fmt, args);
    va_end(args);
    error_set(job->err, code, "line %d of the chat template: %s", job->line, text);
    job_abandon(job);
}

static char *new_block(struct job *job, size_t bytes) {
    struct block *block = malloc(sizeof *block + bytes);
    if (!block)
        job_fail(job, ST_NO_MEMORY, "out of memory");
    block->older = job->blocks;
    job->blocks = block;
    return block->bytes;
}

void *job_alloc(struct job *job, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes >= job->budget / 8 * 8)
        job_fail(job, ST_TOO_LARGE, "it needs more memory than a template may use");
    bytes = ROUND_UP(MAX(bytes, 1), 8);
    job->budget -= bytes;
    if (bytes > BLOCK_BYTES / 8)
        return new_block(job, bytes);
    if (bytes > job->room) {
        job->next = new_block(job, BLOCK_BYTES);
        job->room = BLOCK_BYTES;
    }
    job->next += bytes;
    job->room -= bytes;
    return job->next - bytes;
}

/* The capacity is the next power of two, so it need not be stored. */
void *job_extend(struct job *job, void *items, size_t count, size_t size) {
    if (count & (count - 1))
        return items;
    void *larger = job_alloc(job, count ? 2 * count : 1, size);
    return count ? memcpy(larger, items, count * size) : larger;
}

void job_enter(struct job *job) {
    if (++job->depth > MAX_DEPTH)
        job_fail(job, ST_TOO_LARGE, "it nests more than %d deep", MAX_DEPTH);
}
