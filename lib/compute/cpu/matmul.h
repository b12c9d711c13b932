/* matmul.h: products that are PANEL columns wide, on the calling thread. Linear layers and
 * attention are both made of these. k is a multiple of 8 for matmul_rows. */
#pragma once

#include <stdbool.h>

#include "lib/base/dtype.h"

enum { PANEL = 16 };

struct floats {
    float *data;
    size_t stride;
};

/* out[i][j] = x[i] . w[j] over k values, for m rows of x. The rows of w may lie anywhere. */
void matmul_rows(struct floats out, struct floats x, uint32_t m, const void *const w[PANEL],
                 enum dtype type, uint32_t k);
/* out[i][j] (+)= the sum over p < k of x[i][p] * panel[p][j]. */
void matmul_panel(struct floats out, struct floats x, uint32_t m, struct floats panel, uint32_t k,
                  bool accumulate);
