#include "lib/compute/weights.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "lib/checkpoint/safetensors.h"

enum { NAME_LEN = 256, BOUNCE_BYTES = 4 << 20 };

struct weights {
    struct device *dev;
    struct safetensors *files; /* NULL: dummy weights */
    char scope[NAME_LEN / 2];
    struct error error;
};

struct name {
    char text[NAME_LEN];
};

struct weights *weights_open(const struct checkpoint *ckpt, struct device *d, bool dummy,
                             struct error *err) {
    if (json_is_object(json_object_get(ckpt->config, "quantization_config"))) {
        error_set(err, ST_INVALID,
                  "config.json: quantization_config is not supported; use a "
                  "bfloat16, float16 or float32 checkpoint");
        return NULL;
    }
    struct safetensors *files = NULL;
    if (!dummy && d->op) {
        files = safetensors_open(ckpt->dir, err);
        if (!files)
            return NULL;
    }
    struct weights *w = xcalloc(1, sizeof *w);
    w->dev = d;
    w->files = files;
    return w;
}

enum status weights_close(struct weights *w, struct error *err) {
    if (w->error.code == ST_OK && device_status(w->dev, &w->error) == ST_OK && w->files) {
        const char *surplus = safetensors_first_unused(w->files);
        if (surplus)
            error_set(&w->error, ST_INVALID,
                      "the checkpoint holds tensor %s, which config.json's model does not have",
                      surplus);
    }
    enum status status = w->error.code;
    if (status != ST_OK)
        *err = w->error;
    safetensors_close(w->files);
    free(w);
    return status;
}

void weights_scope(struct weights *w, const char *fmt, ...) {
    va_list args;
    va_start(args, fmt);
    vsnprintf(w->scope, sizeof w->scope, fmt, args);
    va_end(args);
}

static struct name full_name(const struct weights *w, const char *name) {
    struct name full;
    snprintf(full.text, sizeof full.text, "%s%s", w->scope, name);
    return full;
}

static struct stored_tensor *find(const struct weights *w, const char *name) {
    struct name full = full_name(w, name);
    return w->files ? safetensors_find(w->files, full.text) : NULL;
}

bool weights_has(const struct weights *w, const char *name) {
    return find(w, name) != NULL;
}

void weights_skip(struct weights *w, const char *start) {
    struct name full = full_name(w, start);
    if (w->files)
        safetensors_skip(w->files, full.text);
}

static struct name shape_text(const struct shape *shape) {
    struct name out = {"["};
    size_t len = 1;
    for (uint32_t i = 0; i < shape->rank; i++)
        len += (size_t)snprintf(out.text + len, sizeof out.text - len, "%s%llu", i ? ", " : "",
                                (unsigned long long)shape->dims[i]);
    out.text[len] = ']';
    return out;
}

/* Converts and pads through a small buffer, unless the stored bytes are already what `to` holds. */
static void copy(struct device *d, struct tensor to, const struct stored_tensor *from) {
    size_t row_bytes = to.cols * dtype_size(to.type);
    if (to.type == from->type && (to.cols == to.stride || to.rows == 1)) {
        d->op->upload(d, to.data, from->data, to.rows * row_bytes);
        return;
    }
    struct tensor bounce = to;
    bounce.rows = (uint32_t)MIN(to.rows, MAX(1, BOUNCE_BYTES / row_bytes));
    bounce.data = xcalloc(tensor_bytes(bounce), 1);
    for (uint32_t first = 0; first < to.rows; first += bounce.rows) {
        uint32_t n = MIN(bounce.rows, to.rows - first);
        for (size_t r = 0; r < n; r++)
            dtype_convert(tensor_row(bounce, r), to.type,
                          from->data + (first + r) * to.cols * dtype_size(from->type), from->type,
                          to.cols);
        size_t bytes = to.rows == 1 ? row_bytes : tensor_bytes(tensor_rows(to, first, n));
        d->op->upload(d, tensor_row(to, first), bounce.data, bytes);
    }
    free(bounce.data);
}

static uint64_t name_seed(const char *name) {
    uint64_t seed = 0;
    for (const char *c = name; *c; c++)
        seed = rng_at(seed, (unsigned char)*c);
    return seed;
}

/* `mean` and `std` are those of the dummy values. */
static void fill(struct weights *w, const char *name, struct tensor to, struct shape shape,
                 float mean, float std) {
    if (!to.data || w->error.code != ST_OK)
        return;
    struct name full = full_name(w, name);
    if (!w->files) {
        struct tensor dense = to.rows == 1 ? tensor_reshape(to, 1, to.cols)
                                           : tensor_reshape(to, to.rows, (uint32_t)to.stride);
        w->dev->op->fill_random(w->dev, dense, name_seed(full.text), mean, std);
        return;
    }
    struct stored_tensor *stored = find(w, name);
    if (!stored) {
        error_set(&w->error, ST_INVALID, "tensor %s is missing from the checkpoint", full.text);
    } else if (stored->shape.rank != shape.rank ||
               memcmp(stored->shape.dims, shape.dims, sizeof shape.dims) != 0) {
        struct name has = shape_text(&stored->shape), wanted = shape_text(&shape);
        error_set(&w->error, ST_INVALID, "tensor %s has shape %s, but config.json implies %s",
                  full.text, has.text, wanted.text);
    } else if (!stored->data) {
        error_set(&w->error, ST_INVALID, "tensor %s is %s; BF16, F16 and F32 are supported",
                  full.text, stored->type_name);
    } else {
        stored->used = true;
        copy(w->dev, to, stored);
    }
}

static struct tensor room(struct weights *w, enum dtype type, uint32_t rows, uint32_t cols) {
    if (w->error.code != ST_OK)
        return (struct tensor){.type = type, .rows = rows, .cols = cols};
    return device_tensor(w->dev, type, rows, cols);
}

struct tensor weights_room(struct weights *w, const char *like, uint32_t rows, uint32_t cols) {
    /* A CPU keeps every stored bit, and is fastest on the fewest bytes. */
    const struct stored_tensor *stored = find(w, like);
    bool wide = !w->dev->is_gpu && stored && stored->type != DTYPE_BF16;
    return room(w, wide ? DTYPE_F32 : DTYPE_BF16, rows, cols);
}

void weights_fill_matrix(struct weights *w, const char *name, struct tensor part) {
    fill(w, name, part, (struct shape){2, {part.rows, part.cols}}, 0, 1 / sqrtf((float)part.cols));
}

void weights_fill_bias(struct weights *w, const char *name, struct tensor part) {
    fill(w, name, part, (struct shape){1, {part.cols}}, 0, 0.02F);
}

struct tensor weights_matrix(struct weights *w, const char *name, uint32_t rows, uint32_t cols) {
    struct tensor t = weights_room(w, name, rows, cols);
    weights_fill_matrix(w, name, t);
    return t;
}

struct tensor weights_patch_matrix(struct weights *w, const char *name, uint32_t rows,
                                   uint32_t patch) {
    struct tensor t = weights_room(w, name, rows, 3 * patch * patch);
    fill(w, name, t, (struct shape){4, {rows, 3, patch, patch}}, 0, 1 / sqrtf((float)t.cols));
    t.cols = ROUND_UP(t.cols, 8);
    return t;
}

struct tensor weights_bias_room(struct weights *w, uint32_t n) {
    return room(w, w->dev->act, 1, n);
}

struct norm weights_norm(struct weights *w, const char *name, uint32_t n, enum norm_kind kind,
                         float eps, bool bias) {
    struct norm norm = {.kind = kind, .eps = eps, .gain = room(w, DTYPE_F32, 1, n)};
    char part[NAME_LEN / 2];
    snprintf(part, sizeof part, "%s.weight", name);
    fill(w, part, norm.gain, (struct shape){1, {n}}, 1, 0.02F);
    if (bias) {
        norm.bias = room(w, DTYPE_F32, 1, n);
        snprintf(part, sizeof part, "%s.bias", name);
        weights_fill_bias(w, part, norm.bias);
    }
    return norm;
}
