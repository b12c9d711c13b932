/* A task is one panel of weight rows against one block of input rows. A gated panel is half
 * gate rows and half their up rows, so the activation needs no second pass. */
#include <math.h>

#include "lib/base/macros.h"
#include "lib/compute/cpu/kernels.h"
#include "lib/compute/cpu/matmul.h"
#include "lib/compute/cpu/simd.h"

enum { BLOCK_ROWS = 192 };

struct product {
    const struct device *dev;
    const struct linear_op *op;
    uint32_t block_rows;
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
    matmul_rows((struct floats){sums[0], PANEL},
                (struct floats){tensor_row(op->x, row), op->x.stride}, m, &w, op->x.cols,
                matmul_summation(product->dev, m));
    for (uint32_t i = 0; i < m; i++)
        finish_row(op, sums[i], bias, (float *)tensor_row(op->y, row + i) + col,
                   MIN(outputs, op->y.cols - col));
}

void cpu_linear(struct device *d, const struct linear_op *op) {
    if (!op->y.rows)
        return;
    uint32_t block_rows = CEIL_DIV(op->y.rows, CEIL_DIV(op->y.rows, BLOCK_ROWS));
    uint32_t tasks = CEIL_DIV(op->y.cols, panel_outputs(op)) * CEIL_DIV(op->y.rows, block_rows);
    team_run(cpu_team(d), linear_task, &(struct product){d, op, block_rows}, tasks,
             (uint64_t)op->y.rows * op->w.rows * op->x.cols);
}
