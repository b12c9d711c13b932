/* outbox.h: gathers outputs, so that a router gets one Step message for a step. One thread. */
#pragma once

#include <stdbool.h>

#include "proto/link.h"

struct outbox;

/* Holds this many outputs without allocating. */
struct outbox *outbox_new(size_t expected);
void outbox_free(struct outbox *box);
/* Copies the output. The link must last until the next flush. */
void outbox_add(struct outbox *box, struct link *link, const Pb__Output *output);
/* Sends each link its outputs, in order. False if there were none. */
bool outbox_flush(struct outbox *box, const Pb__Load *load);
