/* The first frame of a GIF, through giflib. As in Pillow, the canvas grows to hold the frame, and
 * what the frame leaves bare has its transparent colour, or else colour 0. */
#include <gif_lib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/image/format.h"

struct reader {
    struct image_file rest;
    bool ran_out;
    GifFileType *gif;
    int code;  /* why it did not open */
    int clear; /* the transparent colour, or NO_TRANSPARENT_COLOR */
};

static int on_read(GifFileType *gif, GifByteType *to, int wanted) {
    struct reader *r = gif->UserData;
    size_t len = MIN((size_t)wanted, r->rest.len);
    r->ran_out |= len < (size_t)wanted;
    memcpy(to, r->rest.data, len);
    r->rest.data += len;
    r->rest.len -= len;
    return (int)len;
}

static bool read_extension(struct reader *r) {
    int kind;
    GifByteType *block;
    GraphicsControlBlock control;
    if (!DGifGetExtension(r->gif, &kind, &block))
        return false;
    if (kind == GRAPHICS_EXT_FUNC_CODE && block && DGifExtensionToGCB(*block, block + 1, &control))
        r->clear = control.TransparentColor;
    while (block)
        if (!DGifGetExtensionNext(r->gif, &block))
            return false;
    return true;
}

/* Reads up to the first frame's pixels. */
static bool open_frame(struct reader *r, struct image_file file) {
    *r = (struct reader){.rest = file, .clear = NO_TRANSPARENT_COLOR};
    r->gif = DGifOpen(r, on_read, &r->code);
    GifRecordType record = UNDEFINED_RECORD_TYPE;
    while (r->gif && DGifGetRecordType(r->gif, &record) && record == EXTENSION_RECORD_TYPE)
        if (!read_extension(r))
            return false;
    return record == IMAGE_DESC_RECORD_TYPE && DGifGetImageDesc(r->gif) &&
           r->gif->Image.Width > 0 && r->gif->Image.Height > 0;
}

static enum status close_reader(struct reader *r, bool ok, struct error *err) {
    int code = r->gif ? r->gif->Error : r->code;
    if (r->gif)
        DGifCloseFile(r->gif, NULL);
    if (ok)
        return ST_OK;
    if (r->ran_out)
        return error_set(err, ST_INVALID, "the GIF is truncated");
    if (code == D_GIF_ERR_NOT_ENOUGH_MEM)
        return error_set(err, ST_NO_MEMORY, "no memory to decode the GIF");
    const char *why = GifErrorString(code);
    return error_set(err, ST_INVALID, "the GIF is damaged: %s", why ? why : "it holds no picture");
}

static enum status describe(struct image_file file, struct stored_image *out, struct error *err) {
    struct reader r;
    bool ok = open_frame(&r, file);
    if (ok) {
        const GifImageDesc *frame = &r.gif->Image;
        *out = (struct stored_image){.size = {MAX(r.gif->SWidth, frame->Left + frame->Width),
                                              MAX(r.gif->SHeight, frame->Top + frame->Height)},
                                     .orientation = 1,
                                     .channels = 4,
                                     .transparent = true,
                                     .scratch_bytes = 65536};
    }
    return close_reader(&r, ok, err);
}

static bool read_indices(GifFileType *gif, uint8_t *canvas, size_t width) {
    /* An interlaced frame takes the first four passes, and another the last. */
    static const struct { int first, step; } passes[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}, {0, 1}};
    const GifImageDesc *frame = &gif->Image;
    for (int p = frame->Interlace ? 0 : 4; p < (frame->Interlace ? 4 : 5); p++)
        for (int y = passes[p].first; y < frame->Height; y += passes[p].step)
            if (!DGifGetLine(gif, canvas + (frame->Top + y) * width + frame->Left, frame->Width))
                return false;
    return true;
}

/* Widens each index to RGBA where it lies, from the last. With no palette, an index is a grey. */
static void look_up_colours(const struct reader *r, uint8_t *pixels, size_t count) {
    const ColorMapObject *map = r->gif->Image.ColorMap ? r->gif->Image.ColorMap : r->gif->SColorMap;
    uint8_t colours[256][4] = {{0}};
    for (int i = 0; i < 256; i++) {
        if (!map)
            memset(colours[i], i, 3);
        else if (i < map->ColorCount)
            memcpy(colours[i], &map->Colors[i], 3);
        colours[i][3] = i == r->clear ? 0 : 255;
    }
    while (count-- > 0)
        memcpy(pixels + count * 4, colours[pixels[count]], 4);
}

static enum status decode(struct image_file file, const struct stored_image *stored,
                          uint8_t *pixels, struct error *err) {
    struct reader r;
    size_t count = (size_t)stored->size.width * stored->size.height;
    bool ok = open_frame(&r, file);
    memset(pixels, MAX(r.clear, 0), count);
    ok = ok && read_indices(r.gif, pixels, stored->size.width);
    if (ok)
        look_up_colours(&r, pixels, count);
    return close_reader(&r, ok, err);
}

const struct image_format FORMAT_GIF = {describe, decode};
