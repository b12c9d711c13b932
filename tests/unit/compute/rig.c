#include "tests/unit/compute/rig.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/base/version.h"
#include "lib/compute/cpu/cpu.h"
#include "tests/unit/compute/plain.h"

struct reported {
    float value, scale; /* an error is judged against the size of its row */
    bool ends_group;    /* and by the root mean square over a group, which is often one value */
};

struct rig {
    struct device *dev;
    bool is_oracle;
    struct rng rng;
    struct reported *values;
    size_t n, capacity;
};

bool rig_on_gpu(void) {
    const char *name = getenv("TESSERA_TEST_DEVICE");
    return name && strcmp(name, "cuda") == 0;
}

struct device *rig_open_subject(void) {
    if (!rig_on_gpu())
        return cpu_open(3, &GROUP_OF_ONE);
    const char *build = getenv("TESSERA_BUILD");
    char *path = xasprintf("%s/lib/tessera/libtessera-cuda.so", build ? build : "build");
    void *library = dlopen(path, RTLD_NOW);
    free(path);
    struct error err = {0};
    struct device *d = library ? ((cuda_open_fn *)dlsym(library, CUDA_OPEN_SYMBOL))(
                                     TESSERA_VERSION, &GROUP_OF_ONE, (uint32_t[]){0}, &err)
                               : NULL;
    if (!d) {
        fprintf(stderr, "%s\n", library ? err.text : dlerror());
        exit(1);
    }
    return d;
}

bool rig_is_oracle(const struct rig *rig) {
    return rig->is_oracle;
}

static struct tensor seeded(struct rig *rig, enum dtype type, uint32_t rows, uint32_t cols,
                            float std, uint16_t kept_bits) {
    struct tensor t = device_tensor(rig->dev, type, rows, cols);
    size_t n = rows * t.stride;
    uint64_t seed = rng_next(&rig->rng);
    uint16_t *rounded = xcalloc(n, sizeof *rounded);
    for (size_t i = 0; i < n; i++)
        rounded[i] = f32_to_bf16(rng_uniform(seed, i, 0, std)) & kept_bits;
    void *typed = xmalloc(tensor_bytes(t));
    dtype_convert(typed, type, rounded, DTYPE_BF16, n);
    rig->dev->op->upload(rig->dev, t.data, typed, tensor_bytes(t));
    free(typed);
    free(rounded);
    return t;
}

struct tensor rig_tensor(struct rig *rig, enum dtype type, uint32_t rows, uint32_t cols,
                         float std) {
    return seeded(rig, type, rows, cols, std, 0xFFFF);
}

struct tensor rig_coarse_tensor(struct rig *rig, enum dtype type, uint32_t rows, uint32_t cols) {
    return seeded(rig, type, rows, cols, 1, 0xFFF0);
}

struct tensor rig_f8_tensor(struct rig *rig, uint32_t rows, uint32_t cols, float std,
                            bool squares) {
    struct tensor t = {.type = DTYPE_F8, .rows = rows, .cols = cols, .stride = cols};
    t.scale_stride = squares ? ROUND_UP(CEIL_DIV(cols, SCALE_BLOCK), 4) : 0;
    size_t n_scales = squares ? (size_t)CEIL_DIV(rows, SCALE_BLOCK) * t.scale_stride : rows;
    uint8_t *values = xmalloc(tensor_bytes(t));
    float *scales = xcalloc(n_scales, sizeof *scales);
    /* Every code but the two NaNs, which have a deviation of about 100. */
    for (size_t i = 0; i < tensor_bytes(t); i++)
        values[i] = (uint8_t)(rng_below(&rig->rng, 127) + 128 * rng_below(&rig->rng, 2));
    for (size_t i = 0; i < n_scales; i++)
        scales[i] =
            bf16_to_f32(f32_to_bf16(std * (float)(40 + rng_below(&rig->rng, 120)) / 1e4F) & 0xFFF0);
    t.data = device_constant(rig->dev, values, tensor_bytes(t));
    t.scales = device_constant(rig->dev, scales, n_scales * sizeof *scales);
    free(values);
    free(scales);
    return t;
}

int32_t *rig_indices(struct rig *rig, uint32_t n, int32_t low, int32_t high) {
    int32_t *host = xcalloc(n, sizeof *host);
    for (uint32_t i = 0; i < n; i++)
        host[i] = low + (int32_t)rng_below(&rig->rng, (uint32_t)(high - low));
    int32_t *copy = device_constant(rig->dev, host, n * sizeof *host);
    free(host);
    return copy;
}

void rig_read(struct device *d, void *to, const void *from, size_t bytes) {
    struct error err;
    d->op->download(d, to, from, bytes);
    if (device_finish(d, &err) != ST_OK)
        fail_msg("%s", err.text);
}

static void add(struct rig *rig, float value, float scale, bool ends_group) {
    rig->values = xgrow(rig->values, &rig->capacity, rig->n + 1, sizeof *rig->values);
    rig->values[rig->n++] = (struct reported){value, scale, ends_group};
}

void rig_report_value(struct rig *rig, float value) {
    add(rig, value, 1, true);
}

static void report(struct rig *rig, struct tensor t, bool by_row, float slack) {
    struct tensor host = t;
    host.data = xmalloc(tensor_bytes(t));
    rig_read(rig->dev, host.data, t.data, tensor_bytes(t));
    float *row = xcalloc(t.stride, sizeof *row);
    for (uint32_t r = 0; r < t.rows; r++) {
        dtype_convert(row, DTYPE_F32, tensor_row(host, r), t.type, t.stride);
        double squares = 0;
        for (size_t c = 0; c < t.stride; c++)
            squares += (double)row[c] * row[c];
        for (size_t c = 0; c < t.stride; c++)
            add(rig, row[c],
                slack * (float)sqrt(squares / (double)t.stride) + (by_row ? 0 : fabsf(row[c])),
                !by_row || c + 1 == t.stride);
    }
    free(row);
    free(host.data);
}

void rig_report(struct rig *rig, struct tensor t) {
    report(rig, t, false, 1);
}

void rig_report_norms(struct rig *rig, struct tensor t) {
    report(rig, t, true, 1);
}

void rig_report_rough_norms(struct rig *rig, struct tensor t) {
    report(rig, t, true, rig_on_gpu() ? 2.5F : 1);
}

static struct rig run_on(struct device *d, bool is_oracle, rig_case *run, const void *params) {
    struct rig rig = {.dev = d, .is_oracle = is_oracle, .rng = {.seed = 7}};
    run(&rig, d, params);
    device_close(d);
    return rig;
}

void rig_compare(rig_case *run, const void *params, bool exact, const char *fmt, ...) {
    /* Rounding to bfloat16 is off by up to 0.004 of a value, and an op rounds up to three times. */
    float limit = rig_on_gpu() && !exact ? 0.02F : 2e-5F;
    struct rig got = run_on(rig_open_subject(), false, run, params);
    struct rig want =
        run_on(rig_on_gpu() ? cpu_open(2, &GROUP_OF_ONE) : plain_open(), true, run, params);
    assert_int_equal(got.n, want.n);
    assert_true(want.n > 0);
    size_t wrong = 0;
    double squares = 0, count = 0;
    for (size_t i = 0; i < want.n; i++) {
        squares += pow(got.values[i].value - want.values[i].value, 2);
        count++;
        if (!want.values[i].ends_group)
            continue;
        double error = sqrt(squares / count);
        squares = count = 0;
        if (!(error <= limit * want.values[i].scale) && wrong++ < 4)
            print_error("value %zu is %g, not %g: an error of %g against a size of %g\n", i,
                        got.values[i].value, want.values[i].value, error, want.values[i].scale);
    }
    free(got.values);
    free(want.values);
    char name[200];
    va_list args;
    va_start(args, fmt);
    vsnprintf(name, sizeof name, fmt, args);
    va_end(args);
    if (wrong)
        fail_msg("%s: %zu of %zu values are wrong", name, wrong, want.n);
}
