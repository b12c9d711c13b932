/* cutting.h: cuts a request's picture into tiles on a thread of the pool, for the dispatcher.
 * Loop thread only. */
#pragma once

#include "router/api/api.h"

/* Answers the dispatcher's `cut`, then calls `done`, once and on the loop. The request and the
 * prompt, which is one of its branches', must live until then. */
void cutting_start(struct api *api, const struct request *r, const struct prompt *prompt,
                   uint32_t picture, struct cut *cut, void (*done)(void *context), void *context);
