/* weights_scan.h: looks for NaN in stored FP8, which the products would read as 480.
 *
 * Parts are gathered and then read by many threads, in batches as small as loading's own, so that
 * a file is not fetched from its disk twice. One thread. */
#pragma once

#include "lib/compute/tensor.h"

struct weights_scan;

/* `processes` share this machine's cores. */
struct weights_scan *weights_scan_open(uint32_t processes);
/* The part is FP8 on the host, and need not be aligned. It and the name must last until close. */
void weights_scan_add(struct weights_scan *s, const char *name, struct tensor part);
/* Frees s, and returns the name of the first part that held a NaN, or NULL. Accepts NULL. */
const char *weights_scan_close(struct weights_scan *s);
