/* job.h: the memory and the way out of one compilation or one rendering. All that a job makes
 * lives in its arena, so a failure anywhere can jump straight back to job_run. One thread. */
#pragma once

#include <setjmp.h>
#include <stddef.h>

#include "lib/base/error.h"

/* Set `err` and `budget`, and leave the rest zero. */
struct job {
    struct error *err;
    size_t budget; /* the bytes that the arena may still take */
    int line;      /* of the template, for messages */
    int depth;
    struct block *blocks;
    char *next;
    size_t room;
    jmp_buf way_out;
};

enum status job_run(struct job *job, void (*work)(void *context), void *context);
void job_free(struct job *job);

/* Ends the job with a message that starts with the line. */
_Noreturn void job_fail(struct job *job, enum status code, const char *fmt, ...)
    __attribute__((format(printf, 3, 4)));
/* Ends the job with the error that job->err holds. */
_Noreturn void job_abandon(struct job *job);

/* The memory is not cleared. */
void *job_alloc(struct job *job, size_t count, size_t size) __attribute__((returns_nonnull));
/* Returns the array with room for one more item. It must have been made only by this call. */
void *job_extend(struct job *job, void *items, size_t count, size_t size)
    __attribute__((returns_nonnull));

/* Every recursion goes between these two. */
void job_enter(struct job *job);
static inline void job_leave(struct job *job) {
    job->depth--;
}
