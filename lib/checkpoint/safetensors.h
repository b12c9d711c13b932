/* safetensors.h: the tensors of a checkpoint folder, mapped read-only, or of a file in memory.
 * Every offset and size is checked at open. What it returns lives until close. One thread. */
#pragma once

#include <stdbool.h>

#include "lib/base/dtype.h"
#include "lib/base/error.h"

enum { SHAPE_MAX_RANK = 8, TENSOR_NAME_LEN = 256 };

struct shape {
    uint32_t rank;
    uint64_t dims[SHAPE_MAX_RANK]; /* zero past the rank */
};

struct tensor_name {
    char text[TENSOR_NAME_LEN];
};

/* Cut to fit. */
struct tensor_name tensor_name(const char *fmt, ...) __attribute__((format(printf, 1, 2)));
struct tensor_name shape_text(const struct shape *shape);
bool shape_equal(const struct shape *a, const struct shape *b);

struct stored_tensor {
    char *name;
    char type_name[16];
    enum dtype type;
    const char *data;  /* not aligned; NULL if the type is not one of enum dtype */
    const char *bytes; /* the same place, whatever the type, and not checked against the shape */
    size_t n_bytes;
    struct shape shape;
    bool used; /* for the reader to set */
};

/* The first value that is NaN or larger than the limit either way, or else 0. It needs `data`. */
float stored_first_beyond(const struct stored_tensor *t, float limit);
/* Names the tensor if a value is infinite or not a number. It reads them all, and needs `data`. */
enum status stored_check_finite(const struct stored_tensor *t, struct error *err);

struct safetensors;

/* Follows model.safetensors.index.json, or else opens model.safetensors. NULL on failure. */
struct safetensors *safetensors_open(const char *dir, struct error *err);
struct safetensors *safetensors_open_file(const char *dir, const char *name, struct error *err);
/* For a file from a client, whose header may be 1 MiB at most and in which FP8 is an unknown type.
 * The bytes are borrowed. */
struct safetensors *safetensors_view(const void *file, size_t size, struct error *err);
void safetensors_close(struct safetensors *s); /* accepts NULL */

struct stored_tensor *safetensors_find(const struct safetensors *s, const char *name); /* or NULL */
/* All of them, in the order of their names. */
const struct stored_tensor *safetensors_list(const struct safetensors *s, size_t *count);
bool safetensors_has_start(const struct safetensors *s, const char *start);
/* Marks as used every tensor whose name starts with this. */
void safetensors_skip(struct safetensors *s, const char *start);
const char *safetensors_first_unused(const struct safetensors *s); /* or NULL */
