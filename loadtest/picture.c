#include "loadtest/picture.h"

#include <png.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"

/* Random walks of the three colours, between 8 and 119. */
static uint8_t *make_walk(struct rng *rng, size_t steps) {
    uint8_t *walk = xmalloc(3 * steps);
    for (size_t i = 0; i < 3 * steps; i++) {
        int level = i < 3 ? (int)rng_below(rng, 128) : walk[i - 3] + (int)rng_below(rng, 5) - 2;
        walk[i] = (uint8_t)MIN(MAX(level, 8), 119);
    }
    return walk;
}

/* Smooth colour from a walk across and a walk down, and grain on top. */
static uint8_t *make_pixels(uint64_t seed, size_t width, size_t height) {
    struct rng rng = {.seed = seed};
    uint8_t *across = make_walk(&rng, width), *down = make_walk(&rng, height);
    uint8_t *pixels = xmalloc(3 * width * height), *out = pixels;
    for (size_t y = 0; y < height; y++) {
        for (size_t x = 0; x < width; x++) {
            int grain = (int)(rng_next(&rng) >> 60) - 8;
            for (size_t c = 0; c < 3; c++)
                *out++ = (uint8_t)(across[3 * x + c] + down[3 * y + c] + grain);
        }
    }
    free(across);
    free(down);
    return pixels;
}

static void write_jpeg(uint8_t *pixels, int width, int height, struct buf *file) {
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    unsigned char *bytes = NULL;
    unsigned long len = 0;
    jpeg_create_compress(&jpeg);
    jpeg_mem_dest(&jpeg, &bytes, &len);
    jpeg.image_width = (JDIMENSION)width;
    jpeg.image_height = (JDIMENSION)height;
    jpeg.input_components = 3;
    jpeg.in_color_space = JCS_RGB;
    jpeg_set_defaults(&jpeg);
    jpeg_set_quality(&jpeg, 90, TRUE);
    jpeg_start_compress(&jpeg, TRUE);
    for (size_t y = 0; y < jpeg.image_height; y++)
        jpeg_write_scanlines(&jpeg, &(JSAMPROW){pixels + y * 3 * jpeg.image_width}, 1);
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    buf_append(file, bytes, len);
    free(bytes);
}

static void append_png(png_structp png, png_bytep bytes, size_t len) {
    buf_append(png_get_io_ptr(png), bytes, len);
}

static void write_png(const uint8_t *pixels, int width, int height, struct buf *file) {
    png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, NULL, NULL, NULL);
    png_infop info = png_create_info_struct(png);
    if (!info)
        abort();
    png_set_write_fn(png, file, append_png, NULL);
    png_set_IHDR(png, info, (png_uint_32)width, (png_uint_32)height, 8, PNG_COLOR_TYPE_RGB,
                 PNG_INTERLACE_NONE, PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
    /* Paeth is what encoders mostly pick for photographs, and the slowest filter to undo. */
    png_set_filter(png, 0, PNG_FILTER_PAETH);
    png_set_compression_level(png, 1);
    png_write_info(png, info);
    for (size_t y = 0; y < (size_t)height; y++)
        png_write_row(png, pixels + y * 3 * (size_t)width);
    png_write_end(png, NULL);
    png_destroy_write_struct(&png, &info);
}

void picture_write(uint8_t *pixels, int width, int height, enum picture_format format,
                   struct buf *file) {
    if (format == PICTURE_JPEG)
        write_jpeg(pixels, width, height, file);
    else
        write_png(pixels, width, height, file);
}

void picture_make(uint64_t seed, int width, int height, enum picture_format format,
                  struct buf *file) {
    uint8_t *pixels = make_pixels(seed, (size_t)width, (size_t)height);
    picture_write(pixels, width, height, format, file);
    free(pixels);
}

void picture_make_changed(uint64_t seed, uint64_t change, int width, int height,
                          enum picture_format format, struct buf *file) {
    size_t across = (size_t)width, down = (size_t)height, wide = across / 8, high = down / 8;
    uint8_t *pixels = make_pixels(seed, across, down), *corner = make_pixels(change, wide, high);
    for (size_t y = 0; y < high; y++)
        memcpy(pixels + 3 * ((down - high + y + 1) * across - wide), corner + 3 * y * wide,
               3 * wide);
    picture_write(pixels, width, height, format, file);
    free(corner);
    free(pixels);
}
