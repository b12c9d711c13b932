/* cuts.h: decides when a picture is cut, and queues the tiles that come of it. The job's owner does
 * the cutting. No I/O. One thread.
 *
 * A picture starts only once it has reserved both its pixels and its rows, so whatever has started
 * can finish. They start by priority, and if memory is short they push out rows that no worker has
 * asked for yet; any tile can be made again. A picture that is being cut for one job is not cut
 * again for another that can share its tiles. A cut lasts until cuts_end, even past its job. */
#pragma once

#include "router/dispatch/supply.h"

/* ST_TOO_LARGE if one of the pictures could never fit in a budget or an encoder. */
enum status cuts_check_budgets(const struct supply *s, const struct prompt *prompt,
                               struct error *err);
/* Starts every cut that may start. */
void cuts_start(struct supply *s);
/* Takes the pixels of those of the first n_whole tiles that it has not taken yet. */
void cuts_take_part(struct supply *s, struct cut *cut, struct cut_tile *tiles, uint32_t n_whole,
                    uint64_t now);
/* Takes the other tiles' pixels and frees the cut; `tiles` is NULL if cutting failed. Returns the
 * picture's job, or NULL if it has ended. */
const struct job_spec *cuts_end(struct supply *s, struct cut *cut, struct cut_tile *tiles,
                                uint64_t now);
/* For a feed that is closing: it waits for no cut, and the tiles of its own will be dropped. */
void cuts_leave(struct feed *feed);
