#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include <png.h>
#include <zlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/image/tiling.h"
#include "tests/unit/router/image_files.h"

static struct image noise(struct image_size size) {
    struct image image = {size, xmalloc(image_bytes(size))};
    for (uint32_t i = 0; i < image_bytes(size); i++)
        image.pixels[i] = (uint8_t)(i * i * 2654435761U >> 24);
    return image;
}

static struct image resized(const struct image *from, struct image_size size,
                            enum resample_filter filter) {
    struct image to = {size, xmalloc(image_bytes(size))};
    assert_true(resample(from, &to, filter));
    return to;
}

/* The checksums are those of torchvision 0.28's output for the same noise. */
static void resizing_equals_torchvision(void **state) {
    (void)state;
    static const struct {
        struct image_size from, to;
        enum resample_filter filter;
        uint32_t crc;
    } cases[] = {
        {{200, 150}, {64, 64}, RESAMPLE_BICUBIC, 0xa80a8d40},
        {{200, 150}, {64, 64}, RESAMPLE_LANCZOS, 0x9a7bda13},
        {{200, 150}, {64, 64}, RESAMPLE_BILINEAR, 0x183c7b4e},
        {{21, 17}, {96, 70}, RESAMPLE_BICUBIC, 0x32bf0d0d},
        {{21, 17}, {96, 70}, RESAMPLE_LANCZOS, 0x0987898b},
        {{45, 700}, {33, 20}, RESAMPLE_LANCZOS, 0xef48f465},
        {{45, 70}, {45, 33}, RESAMPLE_BICUBIC, 0xa507d8df},
        {{45, 70}, {101, 70}, RESAMPLE_BICUBIC, 0xeee95879},
        {{1, 1}, {5, 4}, RESAMPLE_LANCZOS, 0x8530a3e9},
        {{3000, 2}, {7, 9}, RESAMPLE_BICUBIC, 0x462ed9dc},
        {{9, 8}, {9, 8}, RESAMPLE_BICUBIC, 0x8fdec2b9},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct image from = noise(cases[i].from), to = resized(&from, cases[i].to, cases[i].filter);
        assert_int_equal(crc32(0, to.pixels, image_bytes(to.size)), cases[i].crc);
        free(from.pixels);
        free(to.pixels);
    }
}

static void tiles_go_row_by_row_and_the_thumbnail_last(void **state) {
    (void)state;
    struct image original = noise((struct image_size){50, 31});
    struct buf file = make_png(original.size, PNG_FORMAT_RGB, original.pixels);
    struct tiling t = {RESAMPLE_LANCZOS, {40, 20}, {16, 12}, 3, 2, THUMBNAIL_NONE, {20, 8}};
    struct image first = resized(&original, t.first, t.filter);
    struct image canvas = resized(&first, (struct image_size){48, 24}, t.filter);
    for (t.thumbnail = THUMBNAIL_OF_ORIGINAL; t.thumbnail <= THUMBNAIL_OF_CANVAS; t.thumbnail++) {
        struct image tiles[7];
        assert_int_equal(tiling_count(&t), COUNT_OF(tiles));
        assert_int_equal(tiling_cut(&t, as_file(file), tiles, &(struct error){0}), ST_OK);
        for (size_t y = 0; y < 24; y++)
            for (size_t x = 0; x < 48; x++)
                assert_memory_equal(tiles[y / 12 * 3 + x / 16].pixels + (y % 12 * 16 + x % 16) * 3,
                                    canvas.pixels + (y * 48 + x) * 3, 3);
        struct image thumbnail =
            resized(t.thumbnail == THUMBNAIL_OF_CANVAS ? &canvas : &original, t.tile, t.filter);
        assert_memory_equal(tiles[6].pixels, thumbnail.pixels, image_bytes(t.tile));
        free(thumbnail.pixels);
        for (size_t i = 0; i < COUNT_OF(tiles); i++)
            free(tiles[i].pixels);
    }
    free(canvas.pixels);
    free(first.pixels);
    free(original.pixels);
    buf_free(&file);
}

static void tiles_of_several_bands_equal_the_whole_resized(void **state) {
    (void)state;
    static const struct image_size sizes[] = {{1301, 777}, {2048, 301}, {97, 600}, {2048, 600}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct image original = noise(sizes[i]), tiles[5];
        struct buf file = make_png(original.size, PNG_FORMAT_RGB, original.pixels);
        struct tiling t = {RESAMPLE_BICUBIC, sizes[i],  {1024, 300}, 2, 2,
                           THUMBNAIL_FIRST,  {700, 333}};
        assert_int_equal(tiling_count_bands(t.tile), 3);
        assert_int_equal(tiling_cut(&t, as_file(file), tiles, &(struct error){0}), ST_OK);
        struct image whole = resized(&original, t.leading, t.filter);
        struct image canvas = resized(&original, tiling_canvas(&t), t.filter);
        assert_memory_equal(tiles[0].pixels, whole.pixels, image_bytes(t.leading));
        for (size_t y = 0; y < 600; y++)
            for (size_t x = 0; x < 2; x++)
                assert_memory_equal(tiles[1 + y / 300 * 2 + x].pixels + y % 300 * 3072,
                                    canvas.pixels + (y * 2 + x) * 3072, 3072);
        for (size_t k = 0; k < COUNT_OF(tiles); k++)
            free(tiles[k].pixels);
        free(whole.pixels);
        free(canvas.pixels);
        free(original.pixels);
        buf_free(&file);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(resizing_equals_torchvision),
        cmocka_unit_test(tiles_go_row_by_row_and_the_thumbnail_last),
        cmocka_unit_test(tiles_of_several_bands_equal_the_whole_resized),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
