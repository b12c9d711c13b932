/* WebP through libwebp. Of an animation only the first frame is read, on a clear canvas. */
#include <string.h>

#include <webp/decode.h>

#include "router/image/format.h"
#include "router/image/orientation.h"

enum { RIFF_HEADER_BYTES = 12, CHUNK_HEADER_BYTES = 8, FRAME_HEADER_BYTES = 16 };

struct contents {
    struct image_file frame; /* what the decoder is given */
    uint32_t left, top, n_frames;
    unsigned orientation;
};

static enum status fail(VP8StatusCode code, struct error *err) {
    if (code == VP8_STATUS_OUT_OF_MEMORY)
        return error_set(err, ST_NO_MEMORY, "no memory to decode the WebP");
    return error_set(err, ST_INVALID, "the WebP is %s",
                     code == VP8_STATUS_NOT_ENOUGH_DATA ? "truncated" : "damaged");
}

static void read_chunk(const uint8_t *name, const uint8_t *data, size_t len, struct contents *c) {
    if (memcmp(name, "EXIF", 4) == 0) {
        size_t label = len >= 6 && memcmp(data, "Exif\0", 6) == 0 ? 6 : 0; /* left from a JPEG */
        c->orientation = orientation_from_exif(data + label, len - label);
    } else if (memcmp(name, "ANMF", 4) == 0 && len >= FRAME_HEADER_BYTES && c->n_frames++ == 0) {
        c->left = 2 * read_unsigned(data, 3, false);
        c->top = 2 * read_unsigned(data + 3, 3, false);
        c->frame.data = data + FRAME_HEADER_BYTES;
        c->frame.len = len - FRAME_HEADER_BYTES;
    }
}

/* In place: libwebpdemux would allocate for each of a file's chunks, of which millions fit. */
static enum status walk_chunks(struct image_file file, struct contents *c, struct error *err) {
    *c = (struct contents){.frame = file, .orientation = 1};
    size_t end = CHUNK_HEADER_BYTES + (size_t)read_unsigned(file.data + 4, 4, false);
    if (end > file.len)
        return fail(VP8_STATUS_NOT_ENOUGH_DATA, err);
    for (size_t at = RIFF_HEADER_BYTES; at + CHUNK_HEADER_BYTES <= end;) {
        const uint8_t *chunk = file.data + at;
        size_t len = read_unsigned(chunk + 4, 4, false);
        at += CHUNK_HEADER_BYTES;
        if (len > end - at)
            return fail(VP8_STATUS_BITSTREAM_ERROR, err);
        read_chunk(chunk, file.data + at, len, c);
        at += len + len % 2;
    }
    return ST_OK;
}

static enum status describe(struct image_file file, struct stored_image *out, struct error *err) {
    struct contents c;
    TRY(walk_chunks(file, &c, err));
    WebPBitstreamFeatures canvas, frame;
    VP8StatusCode code = WebPGetFeatures(file.data, file.len, &canvas);
    if (code == VP8_STATUS_OK)
        code = WebPGetFeatures(c.frame.data, c.frame.len, &frame);
    if (code != VP8_STATUS_OK)
        return fail(code, err);
    if ((int)c.left + frame.width > canvas.width || (int)c.top + frame.height > canvas.height)
        return fail(VP8_STATUS_BITSTREAM_ERROR, err);
    /* Lossless colours, and lossy alpha, are first decoded whole at four bytes a pixel. */
    *out = (struct stored_image){.size = {(uint32_t)canvas.width, (uint32_t)canvas.height},
                                 .orientation = c.orientation,
                                 .channels = canvas.has_alpha ? 4 : 3,
                                 .transparent = canvas.has_alpha,
                                 .animated = c.n_frames > 1,
                                 .scratch_bytes =
                                     (uint64_t)frame.width * (frame.height + 32) * 6 + (1 << 20)};
    return ST_OK;
}

static enum status decode(struct image_file file, const struct stored_image *stored,
                          uint8_t *pixels, struct error *err) {
    struct contents c;
    TRY(walk_chunks(file, &c, err));
    size_t stride = (size_t)stored->size.width * stored->channels;
    size_t bytes = stride * stored->size.height;
    size_t corner = c.top * stride + (size_t)c.left * stored->channels;
    if (c.n_frames > 0)
        memset(pixels, 0, bytes);
    WebPDecoderConfig config;
    if (!WebPInitDecoderConfig(&config))
        return error_set(err, ST_INTERNAL, "libwebp is not the version that was built against");
    config.output.colorspace = stored->transparent ? MODE_RGBA : MODE_RGB;
    config.output.is_external_memory = 1;
    config.output.u.RGBA = (WebPRGBABuffer){pixels + corner, (int)stride, bytes - corner};
    VP8StatusCode code = WebPDecode(c.frame.data, c.frame.len, &config);
    return code == VP8_STATUS_OK ? ST_OK : fail(code, err);
}

const struct image_format FORMAT_WEBP = {describe, decode};
