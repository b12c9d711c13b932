/* UTF-8, number formats, error texts and typed JSON fields. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>

#include "lib/base/dtype.h"
#include "lib/base/json.h"
#include "lib/base/utf8.h"

static void test_utf8(void **state) {
    (void)state;
    uint32_t back;
    for (uint32_t code = 0; code <= 0x10FFFF; code++) {
        char bytes[4];
        int len = utf8_encode(code, bytes);
        bool surrogate = code >= 0xD800 && code < 0xE000;
        assert_int_equal(utf8_decode(bytes, (size_t)len, &back), surrogate ? -1 : len);
        assert_true(surrogate || (back == code && !utf8_decode(bytes, (size_t)len - 1, &back)));
    }
    assert_int_equal(utf8_decode("\xC0\x80", 2, &back), -1);
    assert_int_equal(utf8_decode("\xE0\x9F\xBF", 3, &back), -1);
    assert_int_equal(utf8_decode("\xF4\x90\x80\x80", 4, &back), -1);
    assert_int_equal(utf8_decode("\xF0\x9F\x98!", 4, &back), -3);
    assert_int_equal(utf8_valid_prefix("a\xC3\xA9\xC3", 4), 3);
}

static void test_number_formats(void **state) {
    (void)state;
    assert_int_equal(f32_to_bf16(1.00390625F), 0x3F80); /* ties go to the even neighbour */
    assert_int_equal(f32_to_bf16(1.01171875F), 0x3F82);
    assert_true(isnan(bf16_to_f32(f32_to_bf16(NAN))));
    float wide[5];
    dtype_convert(wide, DTYPE_F32, (uint16_t[]){0x3C00, 0xC100, 0x0001, 0x7BFF, 0xFC00}, DTYPE_F16,
                  5);
    assert_memory_equal(wide, ((float[]){1, -2.5F, 0x1p-24F, 65504, -INFINITY}), sizeof wide);
}

static void test_eight_bit_floats(void **state) {
    (void)state;
    float wide[5];
    dtype_convert(wide, DTYPE_F32, (uint8_t[]){0x38, 0xC2, 0x01, 0x08, 0x7E}, DTYPE_F8, 5);
    assert_memory_equal(wide, ((float[]){1, -2.5F, 0x1p-9F, 0x1p-6F, 448}), sizeof wide);
    for (uint8_t byte = 0; byte < 0x7E; byte++) {
        float low = f8_to_f32(byte), high = f8_to_f32(byte + 1), tie = (low + high) / 2;
        assert_int_equal(f32_to_f8(low), byte);
        assert_int_equal(f32_to_f8(nextafterf(tie, low)), byte);
        assert_int_equal(f32_to_f8(tie), byte + byte % 2);
        assert_int_equal(f32_to_f8(-nextafterf(tie, high)), 0x80 | (byte + 1));
    }
    assert_int_equal(f32_to_f8(-INFINITY), 0xFE);
    assert_true(isnan(f8_to_f32(f32_to_f8(NAN))));
}

static void test_error_text_is_always_utf8(void **state) {
    (void)state;
    struct error err;
    error_set(&err, ST_INVALID, "bad %s", "\xFF\xC3\xA9\xE2\x82");
    assert_int_equal(error_prefix(&err, "field %d", 2), ST_INVALID);
    assert_string_equal(err.text, "field 2: bad ?\xC3\xA9?"
                                  "?");
}

static void test_fields_keep_the_first_mistake(void **state) {
    (void)state;
    json_t *root = json_loads("{\"a\": 3.0, \"b\": null, \"c\": {\"d\": 2.5, \"e\": 1}}", 0, NULL);
    struct error err = {0};
    struct fields top = {.object = root, .err = &err}, inner = fields_child(&top, "c");
    assert_int_equal(fields_int(&top, "a", 0, 5, 1), 3);
    assert_string_equal(fields_string(&top, "b", "fallback"), "fallback");
    assert_int_equal(err.code, ST_OK);
    assert_int_equal(fields_int(&inner, "d", 0, 5, 1), 1);
    assert_true(fields_bool(&inner, "e", true));
    assert_string_equal(err.text, "c.d must be an integer from 0 to 5");
    json_decref(root);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_utf8),
        cmocka_unit_test(test_number_formats),
        cmocka_unit_test(test_eight_bit_floats),
        cmocka_unit_test(test_error_text_is_always_utf8),
        cmocka_unit_test(test_fields_keep_the_first_mistake),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
