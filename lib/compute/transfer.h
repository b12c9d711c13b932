/* transfer.h: moves parts of stored tensors onto a device, converting them on the way.
 *
 * Parts are gathered and then made by many threads: in place on a CPU, and for a GPU in one pinned
 * buffer while the other is on its way. Failures are the device's. It uses both of the device's
 * fences. One thread. */
#pragma once

#include "lib/checkpoint/adapter.h"
#include "lib/compute/device.h"

/* to = the part of `from` that starts at (first_row, first_col), times its scales, plus the update
 * and the offset. The gaps between the rows of `to` become zeros. */
struct transfer {
    struct tensor to;   /* if it is FP8, `from` is too, and is only copied */
    struct tensor from; /* all of it, on the host and not aligned */
    uint64_t first_row, first_col;
    struct tensor scales; /* optional; likewise on the host, of any type */
    uint32_t block;       /* the side of the square that a scale is for; 0: a row */
    struct low_rank update;
    float offset;
    bool coarse; /* rounded to bfloat16, whatever the type of `to` */
    /* Optional, if `from` is FP8: the part is searched for NaN, which products would read as 480.
     */
    const char *f8_name;
};

struct transfers;

struct transfers *transfers_open(struct device *d);
/* What it points to must last until close. */
void transfers_add(struct transfers *t, const struct transfer *part);
/* Returns once everything is on the device. Accepts NULL. The result is the f8_name of the first
 * part that held a NaN, or NULL. */
const char *transfers_close(struct transfers *t);
