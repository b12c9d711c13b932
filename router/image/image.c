#include "router/image/image.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "router/image/format.h"
#include "router/image/orientation.h"

static enum status describe(struct image_file file, const struct image_format **format,
                            struct stored_image *stored, struct error *err) {
    *stored = (struct stored_image){0};
    *format = format_find(file, err);
    if (!*format)
        return ST_INVALID;
    TRY((*format)->describe(file, stored, err));
    if (file.as_stored)
        stored->orientation = 1;
    return ST_OK;
}

static uint64_t decoding_bytes(const struct stored_image *stored) {
    return (uint64_t)stored->size.width * stored->size.height * stored->channels;
}

enum status image_read_header(struct image_file file, uint64_t max_pixels,
                              struct image_header *header, struct error *err) {
    const struct image_format *format;
    struct stored_image stored;
    TRY(describe(file, &format, &stored, err));
    struct image_size size = orientation_upright_size(stored.size, stored.orientation);
    if ((uint64_t)size.width * size.height > max_pixels)
        return error_set(err, ST_TOO_LARGE,
                         "%" PRIu32 "x%" PRIu32 " is more than --max-image-pixels (%" PRIu64 ")",
                         size.width, size.height, max_pixels);
    uint64_t turned = stored.orientation == 1 ? 0 : image_bytes(size);
    header->size = size;
    header->animated = stored.animated;
    header->decode_bytes = decoding_bytes(&stored) + MAX(stored.scratch_bytes, turned);
    return ST_OK;
}

static enum status no_memory(struct image_size size, struct error *err) {
    return error_set(err, ST_NO_MEMORY, "no memory to decode %" PRIu32 "x%" PRIu32 " pixels",
                     size.width, size.height);
}

/* From RGBA, where it lies. */
static void make_opaque(const struct image *image, bool drop_alpha) {
    const uint8_t *in = image->pixels;
    uint8_t *end = image->pixels + image_bytes(image->size);
    for (uint8_t *out = image->pixels; out < end; out += 3, in += 4) {
        unsigned alpha = drop_alpha ? 255 : in[3];
        for (size_t c = 0; c < 3; c++)
            out[c] = alpha == 255 ? in[c] : 255 - scale_sample(255 - in[c], alpha);
    }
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
    const struct image_format *format;
    struct stored_image stored;
    TRY(describe(file, &format, &stored, err));
    struct image image = {stored.size, malloc(decoding_bytes(&stored))};
    if (!image.pixels)
        return no_memory(stored.size, err);
    enum status status = format->decode(file, &stored, image.pixels, err);
    if (status == ST_OK && stored.transparent)
        make_opaque(&image, file.as_stored);
    if (status == ST_OK)
        return turn_upright(image, stored.orientation, out, err);
    free(image.pixels);
    return status;
}
