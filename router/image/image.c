#include "router/image/image.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/image/format.h"
#include "router/image/orientation.h"

static const struct signature {
    const char *name;
    size_t offset;
    const char *bytes;
    const struct image_format *format; /* NULL: known only so that the refusal can name it */
} SIGNATURES[] = {
    {"PNG", 0, "\x89PNG\r\n\x1a\n", &FORMAT_PNG},
    {"JPEG", 0, "\xff\xd8\xff", &FORMAT_JPEG},
    {"WebP", 8, "WEBP", NULL},
    {"GIF", 0, "GIF8", NULL},
    {"AVIF", 4, "ftypavi", NULL},
    {"HEIC", 4, "ftyphei", NULL},
    {"TIFF", 0, "II*", NULL},
    {"TIFF", 0, "MM", NULL},
    {"BMP", 0, "BM", NULL},
    {"PDF", 0, "%PDF", NULL},
    {"SVG", 0, "<svg", NULL},
};

/* NULL on failure, which is ST_INVALID. */
static const struct image_format *find_format(struct image_file file, struct error *err) {
    for (size_t i = 0; i < COUNT_OF(SIGNATURES); i++) {
        const struct signature *s = &SIGNATURES[i];
        size_t len = strlen(s->bytes);
        if (file.len < s->offset + len || memcmp(file.data + s->offset, s->bytes, len) != 0)
            continue;
        if (!s->format)
            error_set(err, ST_INVALID, "%s is not supported; send PNG or JPEG", s->name);
        return s->format;
    }
    error_set(err, ST_INVALID, "its %zu bytes are not a PNG or JPEG file", file.len);
    return NULL;
}

static uint64_t decoding_bytes(const struct stored_image *stored) {
    return (uint64_t)stored->size.width * stored->size.height * stored->channels;
}

enum status image_read_header(struct image_file file, uint64_t max_pixels,
                              struct image_header *header, struct error *err) {
    const struct image_format *format = find_format(file, err);
    if (!format)
        return ST_INVALID;
    struct stored_image stored;
    TRY(format->describe(file, &stored, err));
    struct image_size size = orientation_upright_size(stored.size, stored.orientation);
    if ((uint64_t)size.width * size.height > max_pixels)
        return error_set(err, ST_TOO_LARGE,
                         "%" PRIu32 "x%" PRIu32 " is more than the limit of %" PRIu64 " pixels",
                         size.width, size.height, max_pixels);
    uint64_t turned = stored.orientation == 1 ? 0 : image_bytes(size);
    header->size = size;
    header->decode_bytes = decoding_bytes(&stored) + MAX(stored.scratch_bytes, turned);
    return ST_OK;
}

static enum status no_memory(struct image_size size, struct error *err) {
    return error_set(err, ST_NO_MEMORY, "no memory to decode %" PRIu32 "x%" PRIu32 " pixels",
                     size.width, size.height);
}

/* Takes over stored.pixels. */
static enum status turn_upright(struct image stored, unsigned orientation, struct image *out,
                                struct error *err) {
    if (orientation == 1) {
        *out = stored;
        return ST_OK;
    }
    out->size = orientation_upright_size(stored.size, orientation);
    out->pixels = malloc(image_bytes(stored.size));
    if (out->pixels)
        orientation_apply(&stored, orientation, out->pixels);
    free(stored.pixels);
    return out->pixels ? ST_OK : no_memory(stored.size, err);
}

enum status image_decode(struct image_file file, struct image *out, struct error *err) {
    const struct image_format *format = find_format(file, err);
    if (!format)
        return ST_INVALID;
    struct stored_image stored;
    TRY(format->describe(file, &stored, err));
    struct image image = {stored.size, malloc(decoding_bytes(&stored))};
    if (!image.pixels)
        return no_memory(stored.size, err);
    enum status status = format->decode(file, &stored, image.pixels, err);
    if (status == ST_OK)
        return turn_upright(image, stored.orientation, out, err);
    free(image.pixels);
    return status;
}
