/* amx.h: products with bfloat16 weights on Intel's matrix units, on the calling thread.
 *
 * Those multiply only bfloat16, so x is first split into its nearest bfloat16 and that of what is
 * left, which together keep 16 bits of it. A row's bits do not depend on the other rows. */
#pragma once

#include "lib/compute/cpu/matmul.h"

enum { AMX_GROUP = 32 /* rows of x that are split together */, AMX_MAX_ROWS = 6 * AMX_GROUP };

/* Whether this process can use them. Nothing else here may be called otherwise. */
bool amx_enable(void);
/* The room for one group of k values a row. */
size_t amx_group_bytes(uint32_t k);
/* Makes one group, at a multiple of 64 bytes, from m <= AMX_GROUP rows. */
void amx_split(void *group, struct floats x, uint32_t m, uint32_t k);
/* As matmul_rows, for m <= AMX_MAX_ROWS rows in groups that follow each other. `out` has room for
 * whole groups. */
void amx_rows(struct floats out, const void *groups, uint32_t m, const struct panel_rows *w,
              uint32_t k);
