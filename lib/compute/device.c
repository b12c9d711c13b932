#include "lib/compute/device.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/version.h"
#include "lib/compute/cpu/cpu.h"

struct allocation {
    struct allocation *next;
    void *memory;
    bool host;
};

static enum status read_cards(const char *list, uint32_t n, uint32_t *cards, struct error *err) {
    const char *at = list;
    for (uint32_t i = 0; i < n; i++) {
        char *end = NULL;
        unsigned long card = list ? strtoul(at, &end, 10) : i;
        if (list && (end == at || card > UINT16_MAX || *end != (i + 1 < n ? ',' : '\0')))
            return error_set(err, ST_INVALID, "--gpus is '%s', but must list %u device number%s",
                             list, n, n == 1 ? "" : "s, one for each rank");
        cards[i] = (uint32_t)card;
        at = list ? end + 1 : NULL;
    }
    return ST_OK;
}

static struct device *open_cuda(const char *list, const struct group *group, struct error *err) {
    uint32_t cards[MAX_RANKS];
    if (read_cards(list, group->size, cards, err) != ST_OK)
        return NULL;
    char *dir = file_program_dir();
    char *path = xasprintf("%s/../lib/tessera/libtessera-cuda.so", dir ? dir : ".");
    /* Never closed: the CUDA runtime keeps threads and exit handlers of its own. */
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    free(path);
    free(dir);
    cuda_open_fn *open = library ? (cuda_open_fn *)dlsym(library, CUDA_OPEN_SYMBOL) : NULL;
    if (open)
        return open(TESSERA_VERSION, group, cards, err);
    error_set(err, ST_UNAVAILABLE, "cannot load the CUDA backend: %s", dlerror());
    return NULL;
}

static bool has_nvidia_driver(void) {
    return access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0;
}

static struct device *open_backend(const struct device_options *options, const struct group *group,
                                   struct error *err) {
    if (options->device == DEVICE_CUDA)
        return open_cuda(options->gpus, group, err);
    if (options->device == DEVICE_AUTO && has_nvidia_driver()) {
        struct error why;
        struct device *d = open_cuda(options->gpus, group, &why);
        if (d)
            return d;
        if (why.code !=
            ST_UNAVAILABLE) { /* a GPU that is there but failing is no reason to crawl */
            *err = why;
            return NULL;
        }
        log_warning("running on the CPU: %s", why.text);
    }
    return cpu_open((uint32_t)options->threads, group);
}

struct device *device_open(const struct device_options *options, const struct group *group,
                           struct error *err) {
    struct device *d = open_backend(options, group ? group : &GROUP_OF_ONE, err);
    if (d)
        d->deterministic = options->deterministic;
    return d;
}

struct device *device_open_counter(void) {
    struct device *d = xcalloc(1, sizeof *d);
    d->act = DTYPE_BF16;
    d->is_gpu = true;
    return d;
}

void device_close(struct device *d) {
    if (!d || !d->op) {
        free(d);
        return;
    }
    while (d->allocations) {
        struct allocation *a = d->allocations;
        d->allocations = a->next;
        d->op->release(d, a->memory, a->host);
        free(a);
    }
    d->op->close(d);
}

static void *allocate(struct device *d, size_t bytes, bool host) {
    if (d->error.code != ST_OK)
        return NULL;
    void *memory = d->op ? d->op->alloc(d, MAX(bytes, 1), host) : NULL;
    if (d->op && !memory) {
        if (d->error.code == ST_OK)
            error_set(&d->error, ST_NO_MEMORY, "%s has no room for %.0f MiB more after %.0f MiB",
                      host ? "the host" : d->name, mebibytes(bytes), mebibytes(d->allocated));
        return NULL;
    }
    d->allocated += host ? 0 : bytes;
    if (memory) {
        struct allocation *a = xmalloc(sizeof *a);
        *a = (struct allocation){d->allocations, memory, host};
        d->allocations = a;
    }
    return memory;
}

void *device_alloc(struct device *d, size_t bytes) {
    return allocate(d, bytes, false);
}

void *device_alloc_host(struct device *d, size_t bytes) {
    return allocate(d, bytes, true);
}

struct tensor device_tensor(struct device *d, enum dtype type, uint32_t rows, uint32_t cols) {
    struct tensor t = {.type = type, .rows = rows, .cols = cols};
    t.stride = ROUND_UP((size_t)cols, 8);
    t.data = device_alloc(d, tensor_bytes(t));
    return t;
}

void *device_constant(struct device *d, const void *data, size_t bytes) {
    void *memory = device_alloc(d, bytes);
    if (memory)
        d->op->upload(d, memory, data, bytes);
    return memory;
}

enum status device_status(const struct device *d, struct error *err) {
    if (d->error.code != ST_OK)
        *err = d->error;
    return d->error.code;
}

enum status device_finish(struct device *d, struct error *err) {
    d->op->fence_set(d, 0);
    d->op->fence_wait(d, 0);
    return device_status(d, err);
}

enum status device_check_head_dim(const struct device *d, uint32_t dim, struct error *err) {
    if (d->op && !d->op->takes_head_dim(dim))
        return error_set(err, ST_INVALID, "attention heads of size %u are not supported on %s (%s)",
                         dim, d->name,
                         d->is_gpu ? "64, 72, 128 and 256 are" : "multiples of 8 up to 256 are");
    return ST_OK;
}
