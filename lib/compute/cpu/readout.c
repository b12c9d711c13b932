#include "lib/compute/cpu/kernels.h"

enum { PIECE = 256, LANES = 8 };

static float dot(const float *x, const char *weights, enum dtype type, uint32_t n) {
    float w[PIECE], sums[LANES] = {0}, total = 0;
    for (uint32_t at = 0; at < n; at += PIECE) {
        uint32_t count = MIN(n - at, (uint32_t)PIECE);
        dtype_convert(w, DTYPE_F32, weights + at * dtype_size(type), type, count);
        for (uint32_t i = 0; i < count; i++)
            sums[i % LANES] += x[at + i] * w[i];
    }
    for (int i = 0; i < LANES; i++)
        total += sums[i];
    return total;
}

void cpu_readout(struct device *d, const struct readout_op *op) {
    (void)d;
    for (uint32_t i = 0; i < op->y.rows; i++) {
        struct readout_seq seq = op->seqs[i];
        float *y = tensor_row(op->y, i);
        for (uint32_t k = 0; k < op->y.cols; k++) {
            uint32_t row = k < seq.n ? op->ids[seq.first + k] - op->first_id : UINT32_MAX;
            y[k] = row < op->table.rows ? dot(tensor_row(op->x, i), tensor_row(op->table, row),
                                              op->table.type, op->x.cols)
                                        : 0;
        }
    }
}
