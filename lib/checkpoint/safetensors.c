#include "lib/checkpoint/safetensors.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/json.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

#define INDEX_FILE "model.safetensors.index.json"

enum {
    MAX_HEADER_BYTES = 100000000, /* the format's own limit */
    MAX_VIEW_HEADER_BYTES = 1 << 20,
};

struct mapping {
    char *data;
    size_t size;
};

struct safetensors {
    struct mapping *maps;
    size_t n_maps, maps_capacity;
    struct stored_tensor *tensors; /* sorted by name */
    size_t n_tensors, tensors_capacity;
};

struct tensor_name tensor_name(const char *fmt, ...) {
    struct tensor_name name;
    va_list args;
    va_start(args, fmt);
    vsnprintf(name.text, sizeof name.text, fmt, args);
    va_end(args);
    return name;
}

struct tensor_name shape_text(const struct shape *shape) {
    struct tensor_name out = {"["};
    size_t len = 1;
    for (uint32_t i = 0; i < shape->rank; i++)
        len += (size_t)snprintf(out.text + len, sizeof out.text - len, "%s%llu", i ? ", " : "",
                                (unsigned long long)shape->dims[i]);
    out.text[len] = ']';
    return out;
}

bool shape_equal(const struct shape *a, const struct shape *b) {
    return a->rank == b->rank && memcmp(a->dims, b->dims, sizeof a->dims) == 0;
}

float stored_first_beyond(const struct stored_tensor *t, float limit) {
    float values[1024];
    size_t size = dtype_size(t->type), count = t->n_bytes / size;
    for (size_t first = 0, n; first < count; first += n) {
        n = MIN(count - first, COUNT_OF(values));
        dtype_convert(values, DTYPE_F32, t->data + first * size, t->type, n);
        for (size_t i = 0; i < n; i++)
            if (!(fabsf(values[i]) <= limit))
                return values[i];
    }
    return 0;
}

enum status stored_check_finite(const struct stored_tensor *t, struct error *err) {
    if (isfinite(stored_first_beyond(t, FLT_MAX)))
        return ST_OK;
    return error_set(err, ST_INVALID, "tensor %s holds a value that is not finite", t->name);
}

static enum status map_file(const char *path, struct mapping *out, struct error *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_set(err, errno == ENOENT ? ST_NOT_FOUND : ST_IO, "%s", strerror(errno));
    struct stat info;
    enum status status = ST_OK;
    if (fstat(fd, &info) != 0 || info.st_size < 8) {
        status = error_set(err, ST_INVALID, "too short to be a safetensors file");
    } else {
        out->size = (size_t)info.st_size;
        out->data = mmap(NULL, out->size, PROT_READ, MAP_PRIVATE, fd, 0);
        if (out->data == MAP_FAILED)
            status = error_set(err, ST_IO, "cannot map it: %s", strerror(errno));
    }
    close(fd);
    return status;
}

static bool read_size(const json_t *array, size_t i, uint64_t *out) {
    const json_t *value = json_array_get(array, i);
    *out = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

static bool read_shape(const json_t *dims, struct shape *shape, uint64_t *count) {
    if (!json_is_array(dims) || json_array_size(dims) > SHAPE_MAX_RANK)
        return false;
    shape->rank = (uint32_t)json_array_size(dims);
    *count = 1;
    for (uint32_t i = 0; i < shape->rank; i++)
        if (!read_size(dims, i, &shape->dims[i]) ||
            __builtin_mul_overflow(*count, shape->dims[i], count))
            return false;
    return true;
}

static enum status read_entry(const json_t *entry, struct mapping body, struct stored_tensor *t,
                              struct error *err) {
    static const char *const type_names[] = {
        [DTYPE_F32] = "F32", [DTYPE_BF16] = "BF16", [DTYPE_F16] = "F16", [DTYPE_F8] = "F8_E4M3"};
    const char *type = json_string_value(json_object_get(entry, "dtype"));
    const json_t *offsets = json_object_get(entry, "data_offsets");
    uint64_t count, begin, end;
    if (!type || !read_shape(json_object_get(entry, "shape"), &t->shape, &count) ||
        !read_size(offsets, 0, &begin) || !read_size(offsets, 1, &end) || begin > end)
        return error_set(err, ST_INVALID, "needs a valid dtype, shape and data_offsets");
    if (end > body.size)
        return error_set(err, ST_INVALID, "lies past the end of the file, which is cut short");
    t->bytes = body.data + begin;
    t->n_bytes = end - begin;
    snprintf(t->type_name, sizeof t->type_name, "%s", type);
    for (size_t i = 0; i < COUNT_OF(type_names); i++) {
        if (strcmp(type, type_names[i]) != 0)
            continue;
        t->type = (enum dtype)i;
        t->data = t->bytes;
        if (count > end - begin || count * dtype_size(t->type) != end - begin)
            return error_set(err, ST_INVALID, "its size in bytes does not match its shape");
    }
    return ST_OK;
}

static enum status read_header(struct safetensors *s, struct mapping file, uint64_t max_bytes,
                               struct error *err) {
    uint64_t len;
    memcpy(&len, file.data, sizeof len);
    len = le64toh(len);
    if (len > max_bytes || len > file.size - sizeof len)
        return error_set(err, ST_INVALID,
                         "not a whole safetensors file (is it a Git LFS pointer?)");
    json_error_t why;
    json_t *header = json_loadb(file.data + sizeof len, len, JSON_REJECT_DUPLICATES, &why);
    if (!json_is_object(header)) {
        error_set(err, ST_INVALID, "broken header: %s", header ? "not an object" : why.text);
        json_decref(header);
        return ST_INVALID;
    }
    struct mapping body = {file.data + sizeof len + len, file.size - sizeof len - len};
    enum status status = ST_OK;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (status != ST_OK || strcmp(name, "__metadata__") == 0)
            continue;
        s->tensors = xgrow(s->tensors, &s->tensors_capacity, s->n_tensors + 1, sizeof *s->tensors);
        struct stored_tensor *t = &s->tensors[s->n_tensors++];
        *t = (struct stored_tensor){.name = xstrdup(name)};
        if (read_entry(entry, body, t, err) != ST_OK)
            status = error_prefix(err, "tensor %s", name);
    }
    json_decref(header);
    return status;
}

static enum status add_file(struct safetensors *s, const char *dir, const char *name,
                            struct error *err) {
    char *path = xasprintf("%s/%s", dir, name);
    struct mapping file = {0};
    enum status status = map_file(path, &file, err);
    if (status == ST_OK && file.data) {
        s->maps = xgrow(s->maps, &s->maps_capacity, s->n_maps + 1, sizeof *s->maps);
        s->maps[s->n_maps++] = file;
        status = read_header(s, file, MAX_HEADER_BYTES, err);
    }
    if (status != ST_OK)
        error_prefix(err, "%s", path);
    free(path);
    return status;
}

static enum status add_shards(struct safetensors *s, const char *dir, struct error *err) {
    json_t *index;
    TRY(json_read_file(dir, INDEX_FILE, &index, err));
    json_t *seen = json_object();
    enum status status = ST_OK;
    const char *tensor;
    json_t *value;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, value) {
        const char *shard = json_string_value(value);
        if (!shard || strchr(shard, '/')) {
            status = error_set(err, ST_INVALID, INDEX_FILE ": %s needs a plain file name", tensor);
        } else if (!json_object_get(seen, shard)) {
            json_object_set_new(seen, shard, json_true());
            status = add_file(s, dir, shard, err);
        }
        if (status != ST_OK)
            break;
    }
    json_decref(seen);
    json_decref(index);
    return status;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const struct stored_tensor *)a)->name, ((const struct stored_tensor *)b)->name);
}

static enum status add_all(struct safetensors *s, const char *dir, const char *name,
                           struct error *err) {
    TRY(name ? add_file(s, dir, name, err) : add_shards(s, dir, err));
    if (!s->tensors)
        return error_set(err, ST_INVALID, "%s/%s holds no tensors", dir, name ? name : INDEX_FILE);
    qsort(s->tensors, s->n_tensors, sizeof *s->tensors, by_name);
    for (size_t i = 1; i < s->n_tensors; i++)
        if (by_name(&s->tensors[i - 1], &s->tensors[i]) == 0)
            return error_set(err, ST_INVALID, "tensor %s is in two files", s->tensors[i].name);
    return ST_OK;
}

/* With no name, it follows the index. */
struct safetensors *safetensors_open_file(const char *dir, const char *name, struct error *err) {
    struct safetensors *s = xcalloc(1, sizeof *s);
    if (add_all(s, dir, name, err) == ST_OK)
        return s;
    safetensors_close(s);
    return NULL;
}

struct safetensors *safetensors_open(const char *dir, struct error *err) {
    return safetensors_open_file(dir, file_exists(dir, INDEX_FILE) ? NULL : "model.safetensors",
                                 err);
}

static enum status add_view(struct safetensors *s, struct mapping file, struct error *err) {
    if (file.size < sizeof(uint64_t))
        return error_set(err, ST_INVALID, "too short to be a safetensors file");
    TRY(read_header(s, file, MAX_VIEW_HEADER_BYTES, err));
    if (!s->tensors)
        return error_set(err, ST_INVALID, "the file holds no tensors");
    for (size_t i = 0; i < s->n_tensors; i++)
        if (s->tensors[i].type == DTYPE_F8)
            s->tensors[i].data = NULL;
    qsort(s->tensors, s->n_tensors, sizeof *s->tensors, by_name);
    return ST_OK;
}

struct safetensors *safetensors_view(const void *file, size_t size, struct error *err) {
    struct safetensors *s = xcalloc(1, sizeof *s);
    if (add_view(s, (struct mapping){(char *)file, size}, err) == ST_OK)
        return s;
    safetensors_close(s);
    return NULL;
}

void safetensors_close(struct safetensors *s) {
    if (!s)
        return;
    for (size_t i = 0; i < s->n_tensors; i++)
        free(s->tensors[i].name);
    for (size_t i = 0; i < s->n_maps; i++)
        munmap(s->maps[i].data, s->maps[i].size);
    free(s->tensors);
    free(s->maps);
    free(s);
}

struct stored_tensor *safetensors_find(const struct safetensors *s, const char *name) {
    struct stored_tensor key = {.name = (char *)name};
    return bsearch(&key, s->tensors, s->n_tensors, sizeof key, by_name);
}

const struct stored_tensor *safetensors_list(const struct safetensors *s, size_t *count) {
    *count = s->n_tensors;
    return s->tensors;
}

bool safetensors_has_start(const struct safetensors *s, const char *start) {
    for (size_t i = 0; i < s->n_tensors; i++)
        if (strncmp(s->tensors[i].name, start, strlen(start)) == 0)
            return true;
    return false;
}

void safetensors_skip(struct safetensors *s, const char *start) {
    size_t len = strlen(start);
    for (size_t i = 0; i < s->n_tensors; i++)
        s->tensors[i].used |= strncmp(s->tensors[i].name, start, len) == 0;
}

const char *safetensors_first_unused(const struct safetensors *s) {
    for (size_t i = 0; i < s->n_tensors; i++)
        if (!s->tensors[i].used)
            return s->tensors[i].name;
    return NULL;
}
