#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include <png.h>
#include <webp/encode.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "router/image/orientation.h"
#include "tests/unit/router/image_files.h"

static const struct image_file NO_EXIF = {0};

/* Frees the file. */
static void expect_pixels(struct buf file, uint32_t width, uint32_t height, const uint8_t *rgb) {
    struct error err = {0};
    struct image_header header;
    struct image image;
    assert_int_equal(image_read_header(as_file(file), UINT64_MAX, &header, &err), ST_OK);
    assert_int_equal(image_decode(as_file(file), &image, &err), ST_OK);
    assert_int_equal(image.size.width, width);
    assert_int_equal(image.size.height, height);
    assert_memory_equal(&header.size, &image.size, sizeof image.size);
    assert_true(header.decode_bytes >= image_bytes(image.size));
    assert_memory_equal(image.pixels, rgb, image_bytes(image.size));
    free(image.pixels);
    buf_free(&file);
}

/* From a copy of exactly `len` bytes, so that the sanitizer sees any read past them. */
static enum status try_decode(const void *data, size_t len, struct error *err) {
    uint8_t *copy = memcpy(xmalloc(MAX(len, 1)), data, len);
    struct image_file file = {.data = copy, .len = len};
    struct image_header header;
    struct image image = {0};
    enum status status = image_read_header(file, 1 << 20, &header, err);
    if (status == ST_OK)
        status = image_decode(file, &image, err);
    free(image.pixels);
    free(copy);
    return status;
}

static void png_samples_become_rgb(void **state) {
    (void)state;
    const uint8_t rgb[] = {1, 2, 3, 250, 251, 252};
    expect_pixels(make_png((struct image_size){2, 1}, PNG_FORMAT_RGB, rgb), 2, 1, rgb);
    expect_pixels(make_png((struct image_size){1, 2}, PNG_FORMAT_GRAY, (uint8_t[]){7, 200}), 1, 2,
                  (uint8_t[]){7, 7, 7, 200, 200, 200});
    /* This file says that its gamma is 1, which must change nothing. */
    expect_pixels(make_png((struct image_size){1, 1}, PNG_FORMAT_LINEAR_Y, (uint16_t[]){0x4080}), 1,
                  1, (uint8_t[]){0x40, 0x40, 0x40});
}

static void transparency_lies_on_white(void **state) {
    (void)state;
    const uint8_t rgba[] = {10, 20, 30, 255, 10, 20, 30, 0, 0, 100, 255, 128};
    expect_pixels(make_png((struct image_size){3, 1}, PNG_FORMAT_RGBA, rgba), 3, 1,
                  (uint8_t[]){10, 20, 30, 255, 255, 255, 127, 177, 255});
}

static void jpeg_samples_become_rgb(void **state) {
    (void)state;
    struct image_size one = {1, 1};
    expect_pixels(make_jpeg(one, 1, (uint8_t[]){90}, true, NO_EXIF), 1, 1, (uint8_t[]){90, 90, 90});
    expect_pixels(make_jpeg(one, 4, (uint8_t[]){255, 100, 0, 128}, false, NO_EXIF), 1, 1,
                  (uint8_t[]){128, 50, 0});
}

static void every_orientation_comes_out_upright(void **state) {
    (void)state;
    /* abc over def, as each orientation stores it. */
    static const char *const stored[] = {"abcdef", "cbafed", "fedcba", "defabc",
                                         "adbecf", "cfbead", "fcebda", "daebfc"};
    for (unsigned orientation = 1; orientation <= 8; orientation++) {
        uint8_t pixels[18], upright[18];
        for (size_t i = 0; i < sizeof pixels; i++)
            pixels[i] = stored[orientation - 1][i / 3];
        struct image image = {orientation_upright_size((struct image_size){3, 2}, orientation),
                              pixels};
        orientation_apply(&image, orientation, upright);
        assert_memory_equal(upright, "aaabbbcccdddeeefff", sizeof upright);
    }
}

static void exif_is_read_in_both_byte_orders(void **state) {
    (void)state;
    const uint8_t big[] = "MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0";
    const uint8_t little[] = "II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x08\0\0";
    assert_int_equal(orientation_from_exif(big, sizeof big), 6);
    assert_int_equal(orientation_from_exif(little, sizeof little), 8);
    for (size_t len = 0; len < sizeof big; len++)
        assert_int_equal(orientation_from_exif(big, len), 1);
    expect_pixels(make_jpeg((struct image_size){2, 1}, 1, (uint8_t[]){128, 128}, false,
                            (struct image_file){.data = big, .len = sizeof big}),
                  1, 2, (uint8_t[]){128, 128, 128, 128, 128, 128});
}

static void as_stored_nothing_is_turned_blended_or_scaled(void **state) {
    (void)state;
    const uint8_t exif[] = "MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0";
    struct image_size size = {2, 1};
    struct buf files[] = {make_png(size, PNG_FORMAT_GA, (uint8_t[]){9, 0, 255, 7}),
                          make_png(size, PNG_FORMAT_LINEAR_Y, (uint16_t[]){9, 0x100}),
                          make_jpeg(size, 1, (uint8_t[]){9, 255}, false,
                                    (struct image_file){exif, sizeof exif, false})};
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        struct image_file file = as_file(files[i]);
        struct image image;
        file.as_stored = true;
        assert_int_equal(image_decode(file, &image, &(struct error){0}), ST_OK);
        assert_memory_equal(&image.size, &size, sizeof size);
        assert_memory_equal(image.pixels, "\t\t\t\xff\xff\xff", 6);
        free(image.pixels);
        buf_free(&files[i]);
    }
}

/* A screen of 1x1 with two colours, and a frame of 2x1 at (1, 0) in which colour 1 is clear. */
static struct buf make_gif(void) {
    static const char bytes[] = "GIF89a\1\0\1\0\x80\0\0abcdef!\xf9\4\1\0\0\1\0"
                                ",\1\0\0\0\2\0\1\0\0\2\2\x44\x0a\0;";
    struct buf file = {0};
    buf_append(&file, bytes, sizeof bytes - 1);
    return file;
}

static struct buf make_webp(struct image_size size, const uint8_t *rgb, bool lossless) {
    int width = (int)size.width, height = (int)size.height;
    uint8_t *bytes;
    size_t len = lossless ? WebPEncodeLosslessRGB(rgb, width, height, width * 3, &bytes)
                          : WebPEncodeRGB(rgb, width, height, width * 3, 50, &bytes);
    struct buf file = {0};
    buf_append(&file, bytes, len);
    WebPFree(bytes);
    return file;
}

/* One frame of 1x1, at (2, 0) on a clear canvas of 3x1. */
static struct buf make_animation(void) {
    static const char head[] = "RIFF\0\0\0\0WEBPVP8X\12\0\0\0\x12\0\0\0\2\0\0\0\0\0"
                               "ANMF\0\0\0\0\1\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
    struct buf file = {0}, frame = make_webp((struct image_size){1, 1}, (uint8_t[]){1, 2, 3}, true);
    buf_append(&file, head, sizeof head - 1);
    buf_append(&file, frame.data + 12, frame.len - 12);
    file.data[4] = (char)(file.len - 8);
    file.data[34] = (char)(file.len - 38);
    buf_free(&frame);
    return file;
}

static void a_first_frame_lies_on_its_canvas(void **state) {
    (void)state;
    expect_pixels(make_gif(), 3, 1,
                  (const uint8_t *)"\xff\xff\xff"
                                   "abc\xff\xff\xff");
    expect_pixels(make_animation(), 3, 1, (const uint8_t *)"\xff\xff\xff\xff\xff\xff\1\2\3");
}

enum { N_FILES = 7 };

static void make_noisy_files(struct buf files[N_FILES]) {
    struct image_size size = {19, 17};
    uint8_t noise[19 * 17 * 3];
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = (uint8_t)rng_at(1, i);
    files[0] = make_png(size, PNG_FORMAT_RGB, noise);
    files[1] = make_jpeg(size, 3, noise, false, (struct image_file){.data = noise, .len = 20});
    files[2] = make_jpeg(size, 3, noise, true, NO_EXIF);
    files[3] = make_webp(size, noise, false);
    files[4] = make_webp(size, noise, true);
    files[5] = make_animation();
    files[6] = make_gif();
}

static void a_file_cut_anywhere_is_refused(void **state) {
    (void)state;
    struct buf files[N_FILES];
    make_noisy_files(files);
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        struct error err = {0};
        assert_int_equal(try_decode(files[i].data, files[i].len, &err), ST_OK);
        /* A JPEG's or a GIF's last two bytes only mark its end. */
        for (size_t len = 12; len < files[i].len - 2; len++) {
            assert_int_equal(try_decode(files[i].data, len, &err), ST_INVALID);
            assert_non_null(strstr(err.text, "truncated"));
        }
        buf_free(&files[i]);
    }
}

static void a_damaged_file_is_decoded_or_refused(void **state) {
    (void)state;
    struct buf files[N_FILES];
    make_noisy_files(files);
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        for (size_t at = 0; at < files[i].len; at++) {
            struct error err = {0};
            char flip = (char)(1 + rng_at(2, at) % 255);
            files[i].data[at] ^= flip;
            enum status status = try_decode(files[i].data, files[i].len, &err);
            assert_true(status == ST_OK || status == ST_INVALID || status == ST_TOO_LARGE);
            assert_true(status == ST_OK || err.text[0]);
            files[i].data[at] ^= flip;
        }
        buf_free(&files[i]);
    }
}

static void a_jpeg_of_endless_scans_is_refused(void **state) {
    (void)state;
    struct buf file = make_jpeg((struct image_size){1, 1}, 1, (uint8_t[]){90}, true, NO_EXIF);
    size_t end = file.len - 2, scan = end;
    while (memcmp(file.data + scan, "\xff\xda", 2) != 0)
        scan--;
    struct buf endless = {0};
    buf_append(&endless, file.data, end);
    for (int i = 0; i < 100; i++)
        buf_append(&endless, file.data + scan, end - scan);
    buf_puts(&endless, "\xff\xd9");
    struct error err = {0};
    assert_int_equal(try_decode(endless.data, endless.len, &err), ST_INVALID);
    assert_non_null(strstr(err.text, "scans"));
    buf_free(&endless);
    buf_free(&file);
}

static void limits_and_other_formats_are_named(void **state) {
    (void)state;
    struct error err = {0};
    struct image_header header;
    struct buf file = make_png((struct image_size){30, 20}, PNG_FORMAT_GRAY, NULL);
    assert_int_equal(image_read_header(as_file(file), 600, &header, &err), ST_OK);
    assert_int_equal(image_read_header(as_file(file), 599, &header, &err), ST_TOO_LARGE);
    assert_string_equal(err.text, "30x20 is more than --max-image-pixels (599)");
    buf_free(&file);
    assert_int_equal(try_decode("%PDF-1.7", 8, &err), ST_INVALID);
    assert_string_equal(err.text, "PDF is not supported; send PNG, JPEG, WebP or GIF");
    assert_int_equal(try_decode("", 0, &err), ST_INVALID);
    assert_string_equal(err.text, "its 0 bytes are not a PNG, JPEG, WebP or GIF file");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(png_samples_become_rgb),
        cmocka_unit_test(transparency_lies_on_white),
        cmocka_unit_test(jpeg_samples_become_rgb),
        cmocka_unit_test(every_orientation_comes_out_upright),
        cmocka_unit_test(exif_is_read_in_both_byte_orders),
        cmocka_unit_test(as_stored_nothing_is_turned_blended_or_scaled),
        cmocka_unit_test(a_first_frame_lies_on_its_canvas),
        cmocka_unit_test(a_file_cut_anywhere_is_refused),
        cmocka_unit_test(a_damaged_file_is_decoded_or_refused),
        cmocka_unit_test(a_jpeg_of_endless_scans_is_refused),
        cmocka_unit_test(limits_and_other_formats_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
