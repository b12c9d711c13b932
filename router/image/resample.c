/* As in torchvision: across first, rounded to bytes, then down; an axis that keeps its length is
 * skipped. Both passes blend whole rows, which vectorises fully, because the pass across works on
 * transposed strips. Strips feed the pass down through a window small enough to stay in cache. */
#include "router/image/resample.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/image/rows.h"

enum { STRIP = ROWS_BLOCK, MAX_RADIUS = 3, MAX_PRECISION = 22 };

static double triangle(double x) {
    return x < 1 ? 1 - x : 0;
}

static double cubic(double x) {
    const double a = -0.5;
    if (x < 1)
        return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2 ? ((a * x - 5 * a) * x + 8 * a) * x - 4 * a : 0;
}

static double sinc(double x) {
    return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI);
}

static double lanczos(double x) {
    return x < 3 ? sinc(x) * sinc(x / 3) : 0;
}

static const struct filter {
    double (*weight)(double distance);
    double radius;
} FILTERS[] = {
    [RESAMPLE_LANCZOS] = {lanczos, 3},
    [RESAMPLE_BILINEAR] = {triangle, 1},
    [RESAMPLE_BICUBIC] = {cubic, 2},
};

/* Which inputs make each output along one axis. Empty if the length does not change. */
struct axis {
    struct reach {
        uint32_t first, count;
    } * reach;
    int16_t *weights; /* `pitch` for each output */
    size_t pitch;
    uint32_t precision;
};

/* More than any output's taps, and even. */
static size_t axis_pitch(uint32_t from, uint32_t to, double radius) {
    return 2 * (size_t)ceil(radius * fmax((double)from / to, 1)) + 2;
}

/* Fills in the reaches and the exact weights, and returns the largest weight. */
static double axis_weigh(struct axis *axis, uint32_t from, uint32_t to, const struct filter *filter,
                         double *exact) {
    double scale = (double)from / to, stretch = fmax(scale, 1), shrink = 1 / stretch, largest = 0;
    for (uint32_t i = 0; i < to; i++, exact += axis->pitch) {
        double centre = scale * (i + 0.5), sum = 0;
        uint32_t first = (uint32_t)fmax(centre - filter->radius * stretch + 0.5, 0);
        uint32_t count = (uint32_t)fmin(centre + filter->radius * stretch + 0.5, from) - first;
        axis->reach[i] = (struct reach){first, count};
        for (uint32_t t = 0; t < count; t++) {
            exact[t] = filter->weight(fabs((first + t - centre + 0.5) * shrink));
            sum += exact[t];
        }
        for (uint32_t t = 0; t < count; t++) {
            exact[t] /= sum;
            largest = MAX(largest, exact[t]);
        }
    }
    return largest;
}

/* The caller frees the axis, after a failure too. */
static bool axis_init(struct axis *axis, uint32_t from, uint32_t to, const struct filter *filter) {
    if (from == to)
        return true;
    axis->pitch = axis_pitch(from, to, filter->radius);
    size_t n = axis->pitch * to;
    axis->reach = calloc(to, sizeof *axis->reach);
    axis->weights = malloc(n * sizeof *axis->weights);
    double *exact = calloc(n, sizeof *exact);
    bool ok = axis->reach && axis->weights && exact;
    if (ok) {
        double largest = axis_weigh(axis, from, to, filter, exact);
        axis->precision = MAX_PRECISION;
        while (largest * (1 << axis->precision) + 0.5 >= INT16_MAX + 1)
            axis->precision--;
        for (size_t i = 0; i < n; i++)
            axis->weights[i] =
                (int16_t)(exact[i] * (1 << axis->precision) + copysign(0.5, exact[i]));
    }
    free(exact);
    return ok;
}

static void axis_free(struct axis *axis) {
    free(axis->reach);
    free(axis->weights);
}

static struct taps axis_taps(const struct axis *axis, uint32_t i) {
    return (struct taps){axis->weights + i * axis->pitch, axis->reach[i].count, axis->precision};
}

struct resampler {
    struct image from;
    struct image_size to;
    struct axis across, down;
};

/* The filling of one part. */
struct job {
    const struct resampler *r;
    const struct image *part;
    uint32_t left, top;
    struct reach columns, rows; /* of the input, that the part depends on */
    size_t from_stride, stride;
    uint8_t *strip_in, *strip_out; /* transposed: STRIP bytes for each byte of a row */
    uint8_t *window;               /* rows that have been resized across */
};

static struct reach axis_span(const struct axis *axis, uint32_t first, uint32_t count) {
    if (!axis->reach)
        return (struct reach){first, count};
    struct reach start = axis->reach[first], end = axis->reach[first + count - 1];
    return (struct reach){start.first, end.first + end.count - start.first};
}

static const uint8_t *input_row(const struct job *job, uint32_t y) {
    return job->r->from.pixels + y * job->from_stride + (size_t)job->columns.first * 3;
}

static size_t window_rows(struct image_size from, struct image_size to) {
    return 2 * (axis_pitch(from.height, to.height, MAX_RADIUS) + STRIP);
}

/* Resizes up to STRIP rows from `top` into `out`, and returns how many there were. A last, short
 * strip takes in rows above it, since only whole strips are transposed at full speed. */
static uint32_t resize_strip(const struct job *job, uint32_t top, uint8_t *out) {
    const struct axis *across = &job->r->across;
    uint32_t rows = MIN(STRIP, job->rows.first + job->rows.count - top);
    uint32_t again = top - job->rows.first >= STRIP ? STRIP - rows : 0;
    size_t pixel = (size_t)3 * STRIP;
    rows_transpose(job->strip_in, STRIP, input_row(job, top - again), job->from_stride,
                   rows + again, (size_t)job->columns.count * 3);
    for (uint32_t x = 0; x < job->part->size.width; x++) {
        uint32_t first = across->reach[job->left + x].first - job->columns.first;
        rows_blend(job->strip_out + x * pixel, job->strip_in + first * pixel, pixel, pixel,
                   axis_taps(across, job->left + x));
    }
    rows_transpose(out - again * job->stride, job->stride, job->strip_out, STRIP, job->stride,
                   rows + again);
    return rows;
}

static void resize_both_ways(const struct job *job) {
    const struct resampler *r = job->r;
    size_t stride = job->stride, capacity = window_rows(r->from.size, r->to);
    uint32_t top = job->rows.first, bottom = top; /* the input rows that the window holds */
    for (uint32_t y = 0; y < job->part->size.height; y++) {
        struct reach reach = r->down.reach[job->top + y];
        while (bottom < reach.first + reach.count) {
            if (bottom - top + STRIP > capacity) {
                memmove(job->window, job->window + (reach.first - top) * stride,
                        (bottom - reach.first) * stride);
                top = reach.first;
            }
            bottom += resize_strip(job, bottom, job->window + (bottom - top) * stride);
        }
        rows_blend(job->part->pixels + y * stride, job->window + (reach.first - top) * stride,
                   stride, stride, axis_taps(&r->down, job->top + y));
    }
}

static void keep_width(const struct job *job) {
    const struct axis *down = &job->r->down;
    uint8_t *out = job->part->pixels;
    for (uint32_t y = job->top; y < job->top + job->part->size.height; y++, out += job->stride) {
        if (down->reach)
            rows_blend(out, input_row(job, down->reach[y].first), job->from_stride, job->stride,
                       axis_taps(down, y));
        else
            memcpy(out, input_row(job, y), job->stride);
    }
}

static bool change_width(struct job *job) {
    /* Zeroed, because a short strip is blended whole. */
    job->strip_in = calloc((size_t)job->columns.count * 3, STRIP);
    job->strip_out = malloc(job->stride * STRIP);
    /* With room above the window for the rows that a last strip takes in. */
    uint8_t *room = malloc(job->stride * (STRIP + window_rows(job->r->from.size, job->r->to)));
    bool ok = job->strip_in && job->strip_out && room;
    if (ok && job->r->down.reach) {
        job->window = room + job->stride * STRIP;
        resize_both_ways(job);
    } else if (ok) {
        for (uint32_t y = 0; y < job->part->size.height;)
            y += resize_strip(job, job->top + y, job->part->pixels + y * job->stride);
    }
    free(job->strip_in);
    free(job->strip_out);
    free(room);
    return ok;
}

bool resampler_fill(const struct resampler *r, uint32_t left, uint32_t top,
                    const struct image *part) {
    struct job job = {.r = r,
                      .part = part,
                      .left = left,
                      .top = top,
                      .columns = axis_span(&r->across, left, part->size.width),
                      .rows = axis_span(&r->down, top, part->size.height),
                      .from_stride = (size_t)r->from.size.width * 3,
                      .stride = (size_t)part->size.width * 3};
    if (r->across.reach)
        return change_width(&job);
    keep_width(&job);
    return true;
}

struct resampler *resampler_new(const struct image *from, struct image_size to,
                                enum resample_filter filter) {
    struct resampler *r = xmalloc(sizeof *r);
    *r = (struct resampler){.from = *from, .to = to};
    if (axis_init(&r->across, from->size.width, to.width, &FILTERS[filter]) &&
        axis_init(&r->down, from->size.height, to.height, &FILTERS[filter]))
        return r;
    resampler_free(r);
    return NULL;
}

void resampler_free(struct resampler *r) {
    if (!r)
        return;
    axis_free(&r->across);
    axis_free(&r->down);
    free(r);
}

bool resample(const struct image *from, const struct image *to, enum resample_filter filter) {
    struct resampler *r = resampler_new(from, to->size, filter);
    bool ok = r && resampler_fill(r, 0, 0, to);
    resampler_free(r);
    return ok;
}

static uint64_t axis_bytes(uint32_t from, uint32_t to) {
    size_t weight = sizeof(int16_t) + sizeof(double);
    return to * (axis_pitch(from, to, MAX_RADIUS) * weight + sizeof(struct reach));
}

uint64_t resample_scratch_bytes(struct image_size from, struct image_size to, uint32_t parts,
                                uint32_t part_width) {
    uint64_t columns =
        (uint64_t)from.width * part_width / to.width + axis_pitch(from.width, to.width, MAX_RADIUS);
    uint64_t pixels =
        MIN(columns, from.width) * STRIP + part_width * (window_rows(from, to) + (size_t)2 * STRIP);
    return (from.width == to.width ? 0 : pixels * 3 * parts) + axis_bytes(from.width, to.width) +
           axis_bytes(from.height, to.height);
}
