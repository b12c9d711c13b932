/* Loading's way to a GPU. Without one, a CPU stands in whose uploads happen as late as they may. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/compute/transfer.h"
#include "tests/unit/compute/rig.h"

static struct {
    struct {
        void *to;
        const void *from;
        size_t bytes;
    } copies[4096];
    size_t queued, done, fences[DEVICE_FENCES];
} late;

static void late_upload(struct device *d, void *to, const void *from, size_t bytes) {
    (void)d;
    assert_true(late.queued < COUNT_OF(late.copies));
    late.copies[late.queued].to = to;
    late.copies[late.queued].from = from;
    late.copies[late.queued++].bytes = bytes;
}

static void late_fence_set(struct device *d, uint32_t fence) {
    (void)d;
    late.fences[fence] = late.queued;
}

static void late_fence_wait(struct device *d, uint32_t fence) {
    (void)d;
    for (; late.done < late.fences[fence]; late.done++)
        memcpy(late.copies[late.done].to, late.copies[late.done].from,
               late.copies[late.done].bytes);
}

static struct device *open_gpu(void) {
    static struct ops ops;
    struct device *d = rig_open_subject();
    if (d->is_gpu)
        return d;
    ops = *d->op;
    ops.upload = late_upload;
    ops.fence_set = late_fence_set;
    ops.fence_wait = late_fence_wait;
    d->op = &ops;
    d->is_gpu = true;
    return d;
}

enum { ROWS = 3000, COLS = 4096, SLICES = 1500 };

static void assert_holds(struct device *d, const struct transfer *part) {
    struct tensor got = part->to,
                  from = tensor_cols(part->from, (uint32_t)part->first_col, got.cols);
    got.data = xmalloc(tensor_bytes(got));
    rig_read(d, got.data, part->to.data, tensor_bytes(got));
    for (size_t r = 0; r < got.rows; r++) {
        const uint16_t *row = tensor_row(got, r);
        assert_true(memcmp(row, tensor_row(from, part->first_row + r), got.cols * sizeof *row) ==
                    0);
        for (size_t c = got.cols; c < got.stride; c++)
            assert_int_equal(row[c], 0);
    }
    free(got.data);
}

/* More bytes than both buffers hold, and then more parts than a batch does. */
static void test_parts_arrive_whole(void **state) {
    (void)state;
    struct tensor from = {xmalloc((size_t)ROWS * COLS * 2), DTYPE_BF16, ROWS, COLS, .stride = COLS};
    for (size_t i = 0; i < (size_t)ROWS * COLS / 4; i++)
        ((uint64_t *)from.data)[i] = rng_at(1, i);
    struct device *d = open_gpu();
    struct transfer parts[] = {
        {device_tensor(d, DTYPE_BF16, ROWS, COLS), .from = from},
        {device_tensor(d, DTYPE_BF16, ROWS - 7, COLS), from, .first_row = 7},
        {device_tensor(d, DTYPE_BF16, ROWS - 1, COLS - 13), from, 1, .first_col = 9},
    };
    struct transfer sliced = {device_tensor(d, DTYPE_BF16, SLICES, 12), from, 5, .first_col = 3};
    struct transfers *t = transfers_open(d);
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        transfers_add(t, &parts[i]);
    for (uint32_t r = 0; r < SLICES; r++)
        transfers_add(
            t, &(struct transfer){tensor_rows(sliced.to, r, 1), from, 5 + r, .first_col = 3});
    transfers_close(t);
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        assert_holds(d, &parts[i]);
    assert_holds(d, &sliced);
    device_close(d);
    free(from.data);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_parts_arrive_whole)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
