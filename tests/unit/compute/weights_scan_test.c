#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/compute/weights_scan.h"

static struct tensor zeros(uint32_t rows, uint32_t cols) {
    return (struct tensor){xcalloc(rows, cols), DTYPE_F8, rows, cols, .stride = cols};
}

static bool finds_nan(struct tensor part) {
    struct weights_scan *s = weights_scan_open(UINT32_MAX);
    weights_scan_add(s, "part", part);
    return weights_scan_close(s) != NULL;
}

static void test_only_nan_is_found_wherever_it_lies(void **state) {
    (void)state;
    struct tensor t = zeros(1, 150);
    for (uint32_t value = 0; value <= UINT8_MAX; value++) {
        for (uint32_t at = 0; at < t.cols; at++) {
            memset(t.data, at % 2 ? 0xFE : 0x7E, t.cols);
            ((uint8_t *)t.data)[at] = (uint8_t)value;
            assert_int_equal(finds_nan(t), isnan(f8_to_f32((uint8_t)value)) != 0);
        }
    }
    free(t.data);
}

static void test_a_slice_is_read_and_nothing_around_it(void **state) {
    (void)state;
    struct tensor t = zeros(5, 90), slice = tensor_cols(tensor_rows(t, 1, 3), 7, 70);
    for (uint32_t r = 0; r < t.rows; r++) {
        for (uint32_t c = 0; c < t.cols; c++) {
            memset(t.data, 0, tensor_bytes(t));
            ((uint8_t *)tensor_row(t, r))[c] = 0x7F;
            assert_int_equal(finds_nan(slice), r >= 1 && r < 4 && c >= 7 && c < 77);
        }
    }
    free(t.data);
}

/* More parts than a batch holds, and then more bytes. */
static void test_the_first_bad_part_is_named(void **state) {
    (void)state;
    struct tensor large = zeros(9000, 4096), bad = zeros(1, 1);
    *(uint8_t *)bad.data = 0xFF;
    const uint32_t rows[] = {1500, 8000, 8999};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        uint8_t *spoilt = (uint8_t *)tensor_row(large, rows[i]) + large.cols - 1;
        *spoilt = 0x7F;
        struct weights_scan *s = weights_scan_open(1);
        for (uint32_t r = 0; r < rows[0]; r++)
            weights_scan_add(s, "good", tensor_rows(large, r, 1));
        weights_scan_add(s, "first", large);
        weights_scan_add(s, "second", bad);
        assert_string_equal(weights_scan_close(s), "first");
        *spoilt = 0;
    }
    free(large.data);
    free(bad.data);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_only_nan_is_found_wherever_it_lies),
        cmocka_unit_test(test_a_slice_is_read_and_nothing_around_it),
        cmocka_unit_test(test_the_first_bad_part_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
