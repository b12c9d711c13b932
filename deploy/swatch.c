#include "deploy/swatch.h"

#include <png.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

enum { MAX_SIDE = 10000 };

static const struct {
    const char *name;
    uint32_t rgb;
} colours[] = {
    {"black", 0x000000}, {"blue", 0x0000FF},   {"cyan", 0x00FFFF},   {"gray", 0x808080},
    {"green", 0x008000}, {"orange", 0xFFA500}, {"purple", 0x800080}, {"red", 0xFF0000},
    {"white", 0xFFFFFF}, {"yellow", 0xFFFF00},
};

static enum status parse_colour(const char *text, uint32_t *rgb, struct error *err) {
    if (text[0] == '#' && strspn(text + 1, "0123456789abcdefABCDEF") == 6 && !text[7]) {
        *rgb = (uint32_t)strtoul(text + 1, NULL, 16);
        return ST_OK;
    }
    for (size_t i = 0; i < COUNT_OF(colours); i++) {
        *rgb = colours[i].rgb;
        if (strcasecmp(text, colours[i].name) == 0)
            return ST_OK;
    }
    struct buf names = {0};
    for (size_t i = 0; i < COUNT_OF(colours); i++)
        buf_printf(&names, "%s, ", colours[i].name);
    error_set(err, ST_INVALID, "'%s' is not a colour; use %sor #RRGGBB", text, names.data);
    buf_free(&names);
    return ST_INVALID;
}

enum status swatch_make(const char *left, const char *right, const char *size, struct buf *png,
                        struct error *err) {
    uint32_t rgb[2];
    TRY(parse_colour(left, &rgb[0], err));
    TRY(parse_colour(right, &rgb[1], err));
    char *end;
    size_t width = strtoul(size, &end, 10), height = *end == 'x' ? strtoul(end + 1, &end, 10) : 0;
    if (*end || MIN(width, height) < 1 || MAX(width, height) > MAX_SIDE)
        return error_set(err, ST_INVALID, "--size: '%s' is not WIDTHxHEIGHT, each from 1 to %d",
                         size, MAX_SIDE);

    uint8_t *pixels = xmalloc(width * height * 3);
    for (size_t i = 0; i < width * height * 3; i++)
        pixels[i] = (uint8_t)(rgb[i / 3 % width >= width / 2] >> (16 - i % 3 * 8));
    png_image image = {.version = PNG_IMAGE_VERSION,
                       .width = (png_uint_32)width,
                       .height = (png_uint_32)height,
                       .format = PNG_FORMAT_RGB};
    png_alloc_size_t bytes = PNG_IMAGE_PNG_SIZE_MAX(image); // NOLINT: libpng multiplies in 32 bits
    int written =
        png_image_write_to_memory(&image, buf_reserve(png, bytes), &bytes, 0, pixels, 0, NULL);
    free(pixels);
    if (!written)
        return error_set(err, ST_INTERNAL, "cannot make the picture: %s", image.message);
    buf_commit(png, bytes);
    return ST_OK;
}
