/* walk.h: follows a packed grammar at random, as a worker would, with a token for each byte. */
#pragma once

#include <stdbool.h>

#include "lib/base/buf.h"
#include "lib/base/error.h"

enum { WALK_STOP_TOKEN = 256, WALK_TOKENS = 257 };

/* Appends the text. True if it came to WALK_STOP_TOKEN, and false if it grew long first or the
 * matcher failed, which `err` then says. */
bool walk_grammar(const void *grammar, size_t len, struct buf *text, struct error *err);
