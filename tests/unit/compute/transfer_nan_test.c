#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/compute/cpu/cpu.h"
#include "lib/compute/transfer.h"

static struct tensor zeros(uint32_t rows, uint32_t cols) {
    return (struct tensor){xcalloc(rows, cols), DTYPE_F8, rows, cols, .stride = cols};
}

static void add(struct transfers *s, const char *name, struct tensor to, struct tensor from) {
    transfers_add(s, &(struct transfer){to, from, .f8_name = name});
}

static void test_only_nan_is_found_wherever_it_lies(void **state) {
    (void)state;
    struct tensor t = zeros(1, 150);
    for (uint32_t value = 0; value <= UINT8_MAX; value++) {
        for (uint32_t at = 0; at < t.cols; at++) {
            memset(t.data, at % 2 ? 0xFE : 0x7E, t.cols);
            ((uint8_t *)t.data)[at] = (uint8_t)value;
            assert_int_equal(f8_has_nan(t.data, t.cols), isnan(f8_to_f32((uint8_t)value)) != 0);
        }
    }
    free(t.data);
}

static void test_a_slice_is_read_and_nothing_around_it(void **state) {
    (void)state;
    struct device *d = cpu_open(1, &GROUP_OF_ONE);
    struct tensor t = zeros(5, 90);
    struct transfer slice = {device_tensor(d, DTYPE_F8, 3, 70), t, 1, 7, .f8_name = "part"};
    for (uint32_t r = 0; r < t.rows; r++) {
        for (uint32_t c = 0; c < t.cols; c++) {
            memset(t.data, 0, tensor_bytes(t));
            ((uint8_t *)tensor_row(t, r))[c] = 0x7F;
            struct transfers *s = transfers_open(d);
            transfers_add(s, &slice);
            assert_int_equal(transfers_close(s) != NULL, r >= 1 && r < 4 && c >= 7 && c < 77);
        }
    }
    device_close(d);
    free(t.data);
}

/* More parts than a batch holds, and then more bytes. */
static void test_the_first_bad_part_is_named(void **state) {
    (void)state;
    struct tensor large = zeros(9000, 4096), bad = zeros(1, 1);
    *(uint8_t *)bad.data = 0xFF;
    struct device *d = cpu_open(1, &GROUP_OF_ONE);
    struct tensor to = device_tensor(d, DTYPE_F8, large.rows, large.cols),
                  small = device_tensor(d, DTYPE_F8, 1, 1),
                  rows_to = device_tensor(d, DTYPE_F8, 1500, large.cols);
    const uint32_t rows[] = {1500, 8000, 8999};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        uint8_t *spoilt = (uint8_t *)tensor_row(large, rows[i]) + large.cols - 1;
        *spoilt = 0x7F;
        struct transfers *s = transfers_open(d);
        for (uint32_t r = 0; r < rows[0]; r++)
            add(s, "good", tensor_rows(rows_to, r, 1), tensor_rows(large, r, 1));
        add(s, "first", to, large);
        add(s, "second", small, bad);
        assert_string_equal(transfers_close(s), "first");
        *spoilt = 0;
    }
    device_close(d);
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
