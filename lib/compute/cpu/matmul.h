/* matmul.h: products that are PANEL columns wide, on the calling thread. Linear layers and
 * attention are both made of these. k is a multiple of 8 for matmul_rows. */
#pragma once

#include <stdbool.h>

#include "lib/compute/ops.h"

enum { PANEL = 32, HALF_PANEL = 16 };

struct floats {
    float *data;
    size_t stride;
};

/* Rows of a matrix, which may lie anywhere. */
struct panel_rows {
    enum dtype type;
    bool blocks;      /* FP8 has a scale for each SCALE_BLOCK values, and not one a row */
    size_t row_bytes; /* a hint: from one row to the next, if they mostly follow each other */
    const void *data[PANEL];
    const float *scales[PANEL];
};

/* The two ways to sum. Within one, a row's bits do not depend on the other rows. */
enum summation { SUM_IN_LANES, SUM_IN_ORDER };

/* The faster for m rows of x, unless the device must not look at m. */
enum summation matmul_summation(const struct device *d, uint32_t m);
/* out[i][j] = x[i] . w[j] over k values, for m rows of x. */
void matmul_rows(struct floats out, struct floats x, uint32_t m, const struct panel_rows *w,
                 uint32_t k, enum summation how);
/* out[i][j] (+)= the sum over p < k of x[i][p] * panels[p][j], for j < n, a multiple of HALF_PANEL.
 */
void matmul_panels(struct floats out, struct floats x, uint32_t m, struct floats panels, size_t n,
                   uint32_t k, bool accumulate);
