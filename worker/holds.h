/* holds.h: tells every router which conversations this worker was lately sent, so that any of them
 * can send the next turn here. One thread. */
#pragma once

#include "proto/link.h"

struct holds;

struct holds *holds_new(void);
void holds_free(struct holds *h);
/* Follows the links that open and close; a new one is told all that is remembered. */
void holds_note_link(struct holds *h, const struct link_event *event);
void holds_add(struct holds *h, uint64_t conversation);
