/* colour.h: questions for the colour model (tests/fixtures/colour), each with the answer that it
 * was trained to give; tests/e2e/colour_task.py describes the task. Any thread. */
#pragma once

#include "loadtest/request.h"

/* `model` is the name as JSON. Everything else follows from the seed. */
void colour_request(uint64_t seed, const char *model, struct request *out);
