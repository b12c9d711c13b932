/* PNG through libpng's classic API: the simplified one applies gamma, which transformers does
 * not. */
#include <png.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/image/format.h"
#include "router/image/orientation.h"

enum { SIGNATURE_BYTES = 8, CHUNK_FRAME_BYTES = 12 };

struct reader {
    struct image_file rest;
    struct error *err;
    png_structp png;
    png_infop info;
    int passes;
    bool clips; /* 16-bit grey is read whole */
};

static void on_error(png_structp png, png_const_charp message) {
    struct reader *r = png_get_error_ptr(png);
    error_set(r->err, ST_INVALID, "the PNG is damaged: %s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, png_const_charp message) {
    (void)png, (void)message;
}

static void on_read(png_structp png, png_bytep to, size_t len) {
    struct reader *r = png_get_io_ptr(png);
    if (len > r->rest.len)
        png_error(png, "its data ends early");
    memcpy(to, r->rest.data, len);
    r->rest.data += len;
    r->rest.len -= len;
}

/* Reads up to the pixels, and asks for them as 8-bit RGB or RGBA. */
static void read_header(struct reader *r) {
    png_set_read_fn(r->png, r, on_read);
    /* Skips every optional chunk but transparency, so no text or profile is inflated. */
    png_set_keep_unknown_chunks(r->png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(r->png, r->info);
    r->clips = r->rest.as_stored && png_get_bit_depth(r->png, r->info) == 16 &&
               png_get_color_type(r->png, r->info) == PNG_COLOR_TYPE_GRAY;
    png_set_expand(r->png);
    if (r->clips)
        png_set_strip_alpha(r->png);
    else
        png_set_strip_16(r->png);
    png_set_gray_to_rgb(r->png);
    r->passes = png_set_interlace_handling(r->png);
    png_read_update_info(r->png, r->info);
}

static void read_rows(struct reader *r, uint8_t *pixels) {
    size_t stride = png_get_rowbytes(r->png, r->info);
    uint32_t height = png_get_image_height(r->png, r->info);
    for (int pass = 0; pass < r->passes; pass++)
        for (uint32_t y = 0; y < height; y++)
            png_read_row(r->png, pixels + y * stride, NULL);
}

/* Reads the header, and the pixels too unless they are NULL. The caller destroys the reader. */
static enum status read_png(struct reader *r, uint8_t *pixels) {
    r->png = png_create_read_struct(PNG_LIBPNG_VER_STRING, r, on_error, on_warning);
    r->info = png_create_info_struct(r->png);
    if (!r->info)
        return error_set(r->err, ST_NO_MEMORY, "no memory to read the PNG");
    if (setjmp(png_jmpbuf(r->png)))
        return ST_INVALID;
    read_header(r);
    if (pixels)
        read_rows(r, pixels);
    return ST_OK;
}

/* The EXIF chunk may follow the pixels, where libpng would only reach it by decoding them. */
static enum status walk_chunks(struct image_file file, struct stored_image *out,
                               struct error *err) {
    out->orientation = 1;
    for (size_t at = SIGNATURE_BYTES; file.len - at >= CHUNK_FRAME_BYTES;) {
        const uint8_t *chunk = file.data + at;
        size_t len = read_unsigned(chunk, 4, true);
        if (len > file.len - at - CHUNK_FRAME_BYTES)
            break;
        if (memcmp(chunk + 4, "IEND", 4) == 0)
            return ST_OK;
        if (memcmp(chunk + 4, "eXIf", 4) == 0)
            out->orientation = orientation_from_exif(chunk + 8, len);
        if (memcmp(chunk + 4, "acTL", 4) == 0 && len >= 4)
            out->animated = read_unsigned(chunk + 8, 4, true) > 1;
        at += CHUNK_FRAME_BYTES + len;
    }
    return error_set(err, ST_INVALID, "the PNG is truncated");
}

static enum status describe(struct image_file file, struct stored_image *out, struct error *err) {
    TRY(walk_chunks(file, out, err));
    struct reader r = {.rest = file, .err = err};
    enum status status = read_png(&r, NULL);
    if (status == ST_OK) {
        out->size.width = png_get_image_width(r.png, r.info);
        out->size.height = png_get_image_height(r.png, r.info);
        out->channels = r.clips ? 6 : png_get_channels(r.png, r.info);
        out->transparent = out->channels == 4;
        /* Two rows of the widest samples, and zlib's window. */
        out->scratch_bytes = (uint64_t)out->size.width * 16 + 65536;
    }
    png_destroy_read_struct(&r.png, &r.info, NULL);
    return status;
}

/* From 16-bit RGB that is grey, where it lies. */
static void clip_grey(uint8_t *pixels, size_t count) {
    for (size_t i = 0; i < count; i++)
        memset(pixels + i * 3, (int)MIN(read_unsigned(pixels + i * 6, 2, true), 255), 3);
}

static enum status decode(struct image_file file, const struct stored_image *stored,
                          uint8_t *pixels, struct error *err) {
    struct reader r = {.rest = file, .err = err};
    enum status status = read_png(&r, pixels);
    png_destroy_read_struct(&r.png, &r.info, NULL);
    if (status == ST_OK && r.clips)
        clip_grey(pixels, (size_t)stored->size.width * stored->size.height);
    return status;
}

const struct image_format FORMAT_PNG = {describe, decode};
