#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/base64.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"

static void assert_decodes(const char *text, const void *want, size_t want_len) {
    size_t size = 0;
    void *out = xmalloc(base64_decoded_room(strlen(text)));
    assert_true(base64_decode(text, strlen(text), out, &size));
    assert_int_equal(size, want_len);
    assert_memory_equal(out, want, want_len);
    free(out);
}

static void test_rfc_vectors(void **state) {
    (void)state;
    static const char *const texts[] = {"",         "Zg==",     "Zm8=",    "Zm9v",
                                        "Zm9vYg==", "Zm9vYmE=", "Zm9vYmFy"};
    for (size_t n = 0; n <= 6; n++) {
        struct buf out = {0};
        base64_encode(&out, "foobar", n);
        assert_string_equal(out.data, texts[n]);
        assert_decodes(texts[n], "foobar", n);
        buf_free(&out);
    }
}

static void test_every_length_survives_a_round_trip(void **state) {
    (void)state;
    uint8_t bytes[300];
    for (size_t n = 0; n <= sizeof bytes; n++) {
        for (size_t i = 0; i < n; i++)
            bytes[i] = (uint8_t)rng_at(n, i);
        struct buf text = {0};
        base64_encode(&text, bytes, n);
        assert_decodes(text.data, bytes, n);
        buf_free(&text);
    }
}

static void test_loose_spellings(void **state) {
    (void)state;
    assert_decodes("Zm9v\r\nYm E", "fooba", 5);
    assert_decodes("-_-_", "\xfb\xff\xbf", 3);
}

static void test_every_foreign_byte_is_found_in_every_place(void **state) {
    (void)state;
    char text[80], out[80];
    size_t where = 0;
    for (int c = 0; c < 256; c++) {
        bool known = (c >= 'A' && c <= 'Z') || (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') ||
                     (c && strchr("+/-_= \t\n\v\f\r", c));
        for (size_t at = 0; at < sizeof text && !known; at++) {
            memset(text, 'Q', sizeof text);
            text[at] = (char)c;
            assert_false(base64_decode(text, sizeof text, out, &where));
            assert_int_equal(where, at);
        }
    }
    assert_false(base64_decode("Zg==Zg==", 8, out, &where));
    assert_false(base64_decode("Zm9vY", 5, out, &where));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_rfc_vectors),
        cmocka_unit_test(test_every_length_survives_a_round_trip),
        cmocka_unit_test(test_loose_spellings),
        cmocka_unit_test(test_every_foreign_byte_is_found_in_every_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
