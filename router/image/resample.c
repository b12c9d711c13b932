/* As in torchvision: across first, rounded to bytes, then down; an axis that keeps its length is
 * skipped. Both passes blend whole rows, which vectorises fully, because the pass across works on
 * transposed strips. Strips feed the pass down through a window small enough to stay in cache. */
#include "router/image/resample.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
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
    axis->reach = malloc(to * sizeof *axis->reach);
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

struct job {
    const struct image *from, *to;
    struct axis across, down;
    size_t from_stride, to_stride;
    uint8_t *strip_in, *strip_out; /* transposed: STRIP bytes for each byte of a row */
    uint8_t *window;               /* rows that have been resized across */
};

static size_t window_rows(struct image_size from, struct image_size to) {
    return 2 * (axis_pitch(from.height, to.height, MAX_RADIUS) + STRIP);
}

/* Resizes up to STRIP rows from `top` into `out`, and returns how many there were. */
static uint32_t resize_strip(const struct job *job, uint32_t top, uint8_t *out) {
    uint32_t rows = MIN(STRIP, job->from->size.height - top);
    size_t pixel = (size_t)3 * STRIP;
    rows_transpose(job->strip_in, STRIP, job->from->pixels + top * job->from_stride,
                   job->from_stride, rows, job->from_stride);
    for (uint32_t x = 0; x < job->to->size.width; x++)
        rows_blend(job->strip_out + x * pixel, job->strip_in + job->across.reach[x].first * pixel,
                   pixel, axis_taps(&job->across, x));
    rows_transpose(out, job->to_stride, job->strip_out, STRIP, job->to_stride, rows);
    return rows;
}

static void resize_both_ways(const struct job *job) {
    size_t stride = job->to_stride, capacity = window_rows(job->from->size, job->to->size);
    uint32_t top = 0, bottom = 0; /* the input rows that the window holds */
    for (uint32_t y = 0; y < job->to->size.height; y++) {
        struct reach reach = job->down.reach[y];
        while (bottom < reach.first + reach.count) {
            if (bottom - top + STRIP > capacity) {
                memmove(job->window, job->window + (reach.first - top) * stride,
                        (bottom - reach.first) * stride);
                top = reach.first;
            }
            bottom += resize_strip(job, bottom, job->window + (bottom - top) * stride);
        }
        rows_blend(job->to->pixels + y * stride, job->window + (reach.first - top) * stride, stride,
                   axis_taps(&job->down, y));
    }
}

static void run(const struct job *job) {
    const struct image *from = job->from, *to = job->to;
    size_t stride = job->to_stride;
    if (job->across.reach && job->down.reach) {
        resize_both_ways(job);
    } else if (job->across.reach) {
        for (uint32_t y = 0; y < to->size.height;)
            y += resize_strip(job, y, to->pixels + y * stride);
    } else if (job->down.reach) {
        for (uint32_t y = 0; y < to->size.height; y++)
            rows_blend(to->pixels + y * stride, from->pixels + job->down.reach[y].first * stride,
                       stride, axis_taps(&job->down, y));
    } else {
        memcpy(to->pixels, from->pixels, image_bytes(to->size));
    }
}

bool resample(const struct image *from, const struct image *to, enum resample_filter filter) {
    struct job job = {.from = from,
                      .to = to,
                      .from_stride = (size_t)from->size.width * 3,
                      .to_stride = (size_t)to->size.width * 3};
    /* Zeroed, because a short strip is blended whole. */
    job.strip_in = calloc(job.from_stride, STRIP);
    job.strip_out = malloc(job.to_stride * STRIP);
    job.window = malloc(job.to_stride * window_rows(from->size, to->size));
    bool ok = job.strip_in && job.strip_out && job.window &&
              axis_init(&job.across, from->size.width, to->size.width, &FILTERS[filter]) &&
              axis_init(&job.down, from->size.height, to->size.height, &FILTERS[filter]);
    if (ok)
        run(&job);
    axis_free(&job.across);
    axis_free(&job.down);
    free(job.strip_in);
    free(job.strip_out);
    free(job.window);
    return ok;
}

static uint64_t axis_bytes(uint32_t from, uint32_t to) {
    size_t weight = sizeof(int16_t) + sizeof(double);
    return to * (axis_pitch(from, to, MAX_RADIUS) * weight + sizeof(struct reach));
}

uint64_t resample_scratch_bytes(struct image_size from, struct image_size to) {
    uint64_t pixels = (uint64_t)from.width * STRIP + to.width * (STRIP + window_rows(from, to));
    return pixels * 3 + axis_bytes(from.width, to.width) + axis_bytes(from.height, to.height);
}
