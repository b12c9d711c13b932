#include "lib/compute/transfer.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/compute/cpu/matmul.h"
#include "lib/compute/cpu/team.h"

enum {
    BATCH_BYTES = 32 << 20,
    PIECE_BYTES = 512 << 10,
    MAX_PIECES = 1024,
    MAX_THREADS = 16, /* more only compete for the memory's bandwidth */
};

/* Some rows of a part: one thread's task. */
struct piece {
    struct transfer part;
    struct tensor made; /* on the host, laid out as part.to */
    bool continues;     /* the piece before it, both there and on the device */
    bool has_nan;
};

struct transfers {
    struct device *dev;
    struct team *team;
    char *staging[DEVICE_FENCES]; /* only for a GPU */
    uint32_t turn, n_pieces;
    size_t batch_bytes;
    const char *spoilt; /* the first name with a NaN */
    struct piece pieces[MAX_PIECES];
};

/* To the last value, so that a part of a row leaves the rest of it alone. */
static size_t extent(struct tensor t) {
    return ((t.rows - 1) * t.stride + t.cols) * dtype_size(t.type);
}

static const void *entry(struct tensor t, size_t row, size_t col) {
    return (char *)tensor_row(t, row) + col * dtype_size(t.type);
}

static void apply_scales(const struct transfer *p, size_t row, float *values) {
    for (size_t c = 0, end; c < p->to.cols; c = end) {
        size_t block = p->block ? (p->first_col + c) / p->block : 0;
        end = p->block ? MIN((block + 1) * p->block - p->first_col, p->to.cols) : p->to.cols;
        float scale;
        dtype_convert(&scale, DTYPE_F32, entry(p->scales, row / MAX(p->block, 1), block),
                      p->scales.type, 1);
        for (size_t i = c; i < end; i++)
            values[i] *= scale;
    }
}

/* n entries of a factor, `step` apart from entry `first` on. */
static void read_factor(float *to, struct factor f, size_t first, size_t step, size_t n) {
    size_t size = dtype_size(f.type), run = step == 1 ? n : 1;
    for (size_t i = 0; i < n; i += run)
        dtype_convert(to + i, DTYPE_F32, f.data + (first + i * step) * size, f.type, run);
}

/* The part lies within one expert. */
static void add_update(const struct transfer *p, struct floats values) {
    const struct low_rank *u = &p->update;
    size_t rank = u->rank, rows = p->to.rows;
    size_t expert = p->first_row / u->height, first = p->first_row % u->height;
    float *left = xmalloc(sizeof(float) * rows * rank);
    float *right = xcalloc(rank * values.stride, sizeof(float));
    for (size_t r = 0; r < rows; r++)
        read_factor(left + r * rank, u->rows,
                    expert * u->rows.expert_step + (first + r) * u->rows.step, u->rows.rank_step,
                    rank);
    for (size_t i = 0; i < rows * rank; i++)
        left[i] *= u->scale;
    for (size_t j = 0; j < rank; j++)
        read_factor(right + j * values.stride, u->cols,
                    expert * u->cols.expert_step + j * u->cols.rank_step +
                        p->first_col * u->cols.step,
                    u->cols.step, p->to.cols);
    matmul_panels(values, (struct floats){left, rank}, p->to.rows,
                  (struct floats){right, values.stride}, values.stride, u->rank, true);
    free(left);
    free(right);
}

/* By way of float32, so that a value is rounded once. */
static void compute_rows(const struct transfer *p, struct tensor made) {
    size_t stride = ROUND_UP((size_t)made.cols, PANEL);
    float *values = xcalloc(made.rows * stride, sizeof(float));
    for (size_t r = 0; r < made.rows; r++) {
        dtype_convert(values + r * stride, DTYPE_F32,
                      entry(p->from, p->first_row + r, p->first_col), p->from.type, made.cols);
        if (p->scales.data)
            apply_scales(p, p->first_row + r, values + r * stride);
    }
    if (p->update.rank)
        add_update(p, (struct floats){values, stride});
    for (size_t i = 0; p->offset != 0 && i < made.rows * stride; i++)
        values[i] += p->offset;
    for (size_t i = 0; p->coarse && i < made.rows * stride; i++)
        values[i] = bf16_to_f32(f32_to_bf16(values[i]));
    for (size_t r = 0; r < made.rows; r++)
        dtype_convert(tensor_row(made, r), made.type, values + r * stride, DTYPE_F32, made.cols);
    free(values);
}

static void copy_rows(const struct transfer *p, struct tensor made) {
    size_t run = made.cols == made.stride && made.cols == p->from.stride ? made.rows : 1;
    for (size_t r = 0; r < made.rows; r += run)
        dtype_convert(tensor_row(made, r), made.type,
                      entry(p->from, p->first_row + r, p->first_col), p->from.type,
                      run * made.cols);
}

static bool source_has_nan(const struct transfer *p) {
    size_t run = p->to.cols == p->from.stride ? p->to.rows : 1;
    for (size_t r = 0; r < p->to.rows; r += run)
        if (f8_has_nan(entry(p->from, p->first_row + r, p->first_col), run * p->to.cols))
            return true;
    return false;
}

static void make_piece(const void *context, uint32_t index) {
    struct piece *piece = (struct piece *)context + index;
    const struct transfer *p = &piece->part;
    piece->has_nan = p->f8_name && source_has_nan(p);
    if (piece->made.cols < piece->made.stride)
        memset(piece->made.data, 0, extent(piece->made));
    if (p->scales.data || p->update.rank || p->offset != 0 || p->coarse)
        compute_rows(p, piece->made);
    else
        copy_rows(p, piece->made);
}

static void upload_batch(struct transfers *t) {
    struct device *d = t->dev;
    for (const struct piece *first = t->pieces, *end = first + t->n_pieces, *last; first < end;
         first = last + 1) {
        for (last = first; last + 1 < end && last[1].continues;)
            last++;
        size_t before_last = (size_t)((char *)last->made.data - (char *)first->made.data);
        d->op->upload(d, first->part.to.data, first->made.data, before_last + extent(last->made));
    }
    d->op->fence_set(d, t->turn);
    t->turn = (t->turn + 1) % DEVICE_FENCES;
}

static void flush(struct transfers *t) {
    if (t->dev->is_gpu)
        t->dev->op->fence_wait(t->dev, t->turn);
    team_run(t->team, make_piece, t->pieces, t->n_pieces, t->batch_bytes);
    for (uint32_t i = 0; i < t->n_pieces && !t->spoilt; i++)
        if (t->pieces[i].has_nan)
            t->spoilt = t->pieces[i].part.f8_name;
    if (t->dev->is_gpu)
        upload_batch(t);
    t->n_pieces = 0;
    t->batch_bytes = 0;
}

struct transfers *transfers_open(struct device *d) {
    struct transfers *t = xcalloc(1, sizeof *t);
    t->dev = d;
    t->team = team_new(MIN(team_cores(d->group.size), (uint32_t)MAX_THREADS));
    for (uint32_t i = 0; d->is_gpu && i < DEVICE_FENCES; i++) {
        t->staging[i] = d->op->alloc(d, BATCH_BYTES, true);
        if (!t->staging[i] && d->error.code == ST_OK)
            error_set(&d->error, ST_NO_MEMORY, "the host has no room for loading's buffers");
    }
    return t;
}

void transfers_add(struct transfers *t, const struct transfer *part) {
    struct tensor to = part->to;
    size_t row_bytes = to.stride * dtype_size(to.type);
    uint32_t each = (uint32_t)MAX(1, PIECE_BYTES / row_bytes);
    assert(row_bytes <= BATCH_BYTES);
    for (uint32_t first = 0, n; first < to.rows && t->dev->error.code == ST_OK; first += n) {
        uint64_t height = part->update.rank ? part->update.height : UINT64_MAX;
        n = (uint32_t)MIN(MIN(each, to.rows - first), height - (part->first_row + first) % height);
        struct piece piece = {*part, tensor_rows(to, first, n),
                              .continues = first > 0 && to.cols == to.stride};
        piece.part.to = piece.made;
        piece.part.first_row += first;
        if (t->n_pieces == MAX_PIECES || t->batch_bytes + extent(piece.made) > BATCH_BYTES)
            flush(t);
        if (t->dev->is_gpu)
            piece.made.data = t->staging[t->turn] + t->batch_bytes;
        t->batch_bytes += extent(piece.made);
        t->pieces[t->n_pieces++] = piece;
    }
}

const char *transfers_close(struct transfers *t) {
    if (!t)
        return NULL;
    struct device *d = t->dev;
    if (d->error.code == ST_OK)
        flush(t);
    for (uint32_t i = 0; d->is_gpu && i < DEVICE_FENCES; i++) {
        d->op->fence_wait(d, i);
        d->op->release(d, t->staging[i], true);
    }
    const char *spoilt = t->spoilt;
    team_free(t->team);
    free(t);
    return spoilt;
}
