/* A task is one panel of weight rows against one block of input rows. A gated panel is half
 * gate rows and half their up rows, so the activation needs no second pass. */
#include <math.h>

#include "lib/base/macros.h"
#include "lib/compute/cpu/amx.h"
#include "lib/compute/cpu/kernels.h"
#include "lib/compute/cpu/simd.h"

enum { BLOCK_ROWS = AMX_MAX_ROWS, SPLIT_BLOCK_BYTES = 3 << 19 /* in the second-level cache */ };

struct product {
    const struct device *dev;
    const struct linear_op *op;
    uint32_t block_rows;
    char *split; /* x as the matrix units take it, if they are used */
};

static uint32_t panel_outputs(const struct linear_op *op) {
    return activation_is_gated(op->act) ? HALF_PANEL : PANEL;
}

/* The row of w behind a panel's column. Past the edge it repeats the last, and is not stored. */
static uint32_t weight_row(const struct linear_op *op, uint32_t first, uint32_t column) {
    uint32_t row = MIN(first + column % panel_outputs(op), op->y.cols - 1);
    bool second_half = op->act == (column < HALF_PANEL ? ACT_SWIGLU_GATE_LAST : ACT_SWIGLU);
    return second_half ? op->y.cols + row : row;
}

INLINE f32x8 gelu_tanh(f32x8 x) {
    return gate8(x, (x + x * x * x * 0.044715F) * 1.5957691216F);
}

INLINE void finish_row(const struct linear_op *op, float *sums, const float *bias, float *y,
                       uint32_t n) {
    float scale = op->scale != 0 ? op->scale : 1;
    for (size_t j = 0; j < HALF_PANEL; j += LANES) {
        f32x8 low = load8(sums + j) * scale + load8(bias + j);
        f32x8 high = load8(sums + HALF_PANEL + j) * scale + load8(bias + HALF_PANEL + j);
        if (activation_is_gated(op->act)) {
            low = gate8(low, low) * high;
        } else if (op->act == ACT_GELU_TANH) {
            low = gelu_tanh(low);
            high = gelu_tanh(high);
        }
        store8(sums + j, low);
        store8(sums + HALF_PANEL + j, high);
    }
    for (uint32_t i = 0; op->act == ACT_GELU && i < n; i++)
        sums[i] *= 0.5F * erfcf(-sums[i] * (float)M_SQRT1_2);
    uint32_t j = 0;
    for (; j + LANES <= n; j += LANES)
        store8(y + j, op->accumulate ? load8(y + j) + load8(sums + j) : load8(sums + j));
    for (; j < n; j++)
        y[j] = op->accumulate ? y[j] + sums[j] : sums[j];
}

VECTORISED static void linear_task(const void *context, uint32_t index) {
    const struct product *product = context;
    const struct linear_op *op = product->op;
    uint32_t outputs = panel_outputs(op), panels = CEIL_DIV(op->y.cols, outputs);
    uint32_t col = index % panels * outputs, row = index / panels * product->block_rows;
    uint32_t m = MIN(op->y.rows - row, product->block_rows);

    struct panel_rows w = {.type = op->w.type,
                           .blocks = op->w.scale_stride > 0,
                           .row_bytes = op->w.stride * dtype_size(op->w.type)};
    float bias[PANEL];
    for (uint32_t j = 0; j < PANEL; j++) {
        uint32_t r = weight_row(op, col, j);
        w.data[j] = tensor_row(op->w, r);
        w.scales[j] = op->w.scales ? tensor_scale(op->w, r, 0) : NULL;
        bias[j] = op->bias.data ? ((const float *)op->bias.data)[r] : 0;
    }
    _Alignas(64) float sums[BLOCK_ROWS][PANEL];
    struct floats out = {sums[0], PANEL}, x = {tensor_row(op->x, row), op->x.stride};
    if (product->split)
        amx_rows(out, product->split + row / AMX_GROUP * amx_group_bytes(op->x.cols), m, &w,
                 op->x.cols);
    else
        matmul_rows(out, x, m, &w, op->x.cols, matmul_summation(product->dev, m));
    for (uint32_t i = 0; i < m; i++)
        finish_row(op, sums[i], bias, (float *)tensor_row(op->y, row + i) + col,
                   MIN(outputs, op->y.cols - col));
}

static void split_task(const void *context, uint32_t group) {
    const struct product *product = context;
    struct tensor x = product->op->x;
    uint32_t row = group * AMX_GROUP;
    amx_split(product->split + group * amx_group_bytes(x.cols),
              (struct floats){tensor_row(x, row), x.stride},
              MIN(product->op->y.rows - row, (uint32_t)AMX_GROUP), x.cols);
}

/* In blocks as even as they go, of at most `most` rows and a multiple of `grain`. */
static void run_blocks(struct device *d, const struct linear_op *op, char *split, uint32_t most,
                       uint32_t grain) {
    uint32_t rows = op->y.rows, even = CEIL_DIV(rows, CEIL_DIV(rows, most));
    struct product product = {d, op, ROUND_UP(even, grain), split};
    if (split)
        team_run(cpu_team(d), split_task, &product, CEIL_DIV(rows, AMX_GROUP),
                 (uint64_t)rows * op->x.cols * 4);
    team_run(cpu_team(d), linear_task, &product,
             CEIL_DIV(op->y.cols, panel_outputs(op)) * CEIL_DIV(rows, product.block_rows),
             (uint64_t)rows * op->w.rows * op->x.cols);
}

static void run_on_matrix_units(struct device *d, const struct linear_op *op, char *split) {
    size_t group_bytes = amx_group_bytes(op->x.cols);
    uint32_t fit = (uint32_t)(CPU_SPLIT_BYTES / group_bytes) * AMX_GROUP;
    uint32_t most = (uint32_t)MIN(MAX(SPLIT_BLOCK_BYTES / group_bytes, 1) * AMX_GROUP, BLOCK_ROWS);
    for (uint32_t first = 0; first < op->y.rows; first += fit) {
        struct linear_op part = *op;
        part.y = tensor_rows(op->y, first, MIN(op->y.rows - first, fit));
        part.x = tensor_rows(op->x, first, part.y.rows);
        run_blocks(d, &part, split, most, AMX_GROUP);
    }
}

void cpu_linear(struct device *d, const struct linear_op *op) {
    char *split = ((struct cpu_device *)d)->split;
    if (split && op->w.type == DTYPE_BF16 && amx_group_bytes(op->x.cols) <= CPU_SPLIT_BYTES &&
        matmul_summation(d, op->y.rows) == SUM_IN_ORDER)
        run_on_matrix_units(d, op, split);
    else if (op->y.rows)
        run_blocks(d, op, NULL, BLOCK_ROWS, 1);
}
