#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/api/decision/d3.h"

enum { MOST_BYTES = 8000000, MOST_PIXELS = 16000000 };

static const char before_type[] = "data:image/", after_type[] = ";base64";

static void write_in_thousands(struct buf *out, uint64_t n) {
    if (n >= 1000)
        write_in_thousands(out, n / 1000);
    buf_printf(out, n >= 1000 ? ",%03d" : "%d", (int)(n % 1000));
}

static enum status refuse_count(struct decision *d, const char *before, uint64_t count,
                                const char *after) {
    buf_puts(&d->why, before);
    write_in_thousands(&d->why, count);
    return decision_refuse(d, "%s", after);
}

static enum status check_type(struct decision *d, struct span header) {
    size_t front = strlen(before_type), back = strlen(after_type);
    if (header.len < front + back || !span_starts_with(header, span_of(before_type)) ||
        !span_is(span_cut(header, header.len - back, header.len), after_type))
        return decision_refuse(d, "expected a base64 data URL: data:image/<type>;base64,<data>");
    struct span type = span_cut(header, front, header.len - back);
    if (span_is(type, "png") || span_is(type, "jpeg") || span_is(type, "jpg") ||
        span_is(type, "webp"))
        return ST_OK;
    buf_puts(&d->why, "image data URLs take the types png, jpeg, jpg, webp, got ");
    pyjson_write_string(&d->why, type, PYJSON_REPR);
    return ST_INVALID;
}

/* It is judged trimmed and in lower case. */
static enum status check_header(struct decision *d, struct span header) {
    for (size_t at = header.len; at > 0 && is_white_space(span_previous(header, &at));)
        header.len = at;
    char *lower = xmemdup(header.text, header.len);
    for (size_t i = 0; i < header.len; i++)
        lower[i] = (char)tolower((uint8_t)lower[i]);
    enum status status = check_type(d, (struct span){.text = lower, .len = header.len});
    free(lower);
    return status;
}

static enum status read_url(struct decision *d, struct span url) {
    if (!span_starts_with(url, span_of("data:")))
        return decision_refuse(d, "strict mode: images must be given as a data: URL string, not a "
                                  "file path, web address or PIL image");
    size_t comma = span_find(url, 0, span_of(","));
    TRY(check_header(d, span_cut(url, 0, comma == SIZE_MAX ? 0 : comma)));
    if (url.len - comma - 1 > (size_t)4 * CEIL_DIV(MOST_BYTES, 3))
        return decision_refuse(d, "the encoded data exceeds the 8,000,000 byte limit");
    enum status status = pictures_add(d, span_cut(url, comma + 1, url.len));
    if (status == ST_INVALID)
        return decision_refuse(d, "the data URL does not hold valid base64");
    return status;
}

static enum status check_file(struct decision *d, struct image_file file, struct image_size *size) {
    if (file.len > MOST_BYTES)
        return refuse_count(d, "the decoded data has ", file.len,
                            " bytes, over the 8,000,000 byte limit");
    const char *format = pictures_format(file);
    if (format && strcmp(format, "PNG") != 0 && strcmp(format, "JPEG") != 0 &&
        strcmp(format, "WEBP") != 0)
        return decision_refuse(d, "the image is %s; send PNG, JPEG or WebP", format);
    struct image_header header;
    struct error why;
    bool known = format && image_read_header(file, UINT64_MAX, &header, &why) == ST_OK;
    /* Pillow knows a PNG by the chunks before its pixels, and our header takes in the rest too. */
    if (!known && format && strcmp(format, "PNG") == 0 && memmem(file.data, file.len, "IDAT", 4))
        return decision_refuse(d, "the image failed the integrity check (%s)", why.text);
    if (!known)
        return decision_refuse(d, "the image could not be identified (UnidentifiedImageError: "
                                  "cannot identify image file)");
    *size = header.size;
    uint64_t pixels = (uint64_t)size->width * size->height;
    if (pixels > MOST_PIXELS)
        return refuse_count(d, "the image has ", pixels,
                            " pixels; at most 16,000,000 are accepted");
    return ST_OK;
}

static enum status read_image(struct decision *d, const struct value *url, double *too_narrow) {
    TRY(read_url(d, pyjson_string(url)));
    struct image_size size = {1, 1};
    TRY(check_file(d, d->request->images[d->request->n_images - 1], &size));
    d->n_sound_pictures++;
    double ratio = (double)MAX(size.width, size.height) / MIN(size.width, size.height);
    if (ratio > DECISION_MOST_ASPECT && *too_narrow == 0)
        *too_narrow = ratio;
    return ST_OK;
}

enum status d3_read_images(struct decision *d, const struct value *images, double *too_narrow) {
    if (pyjson_count(images) && !d->model->picture_sizes)
        return decision_refuse(
            d, "image inputs are not available: the checkpoint has no vision tower");
    for (size_t i = 0; i < pyjson_count(images); i++) {
        buf_printf(&d->why, "images[%zu]: ", i);
        enum status status = read_image(d, pyjson_item(images, i), too_narrow);
        if (status != ST_INVALID)
            buf_free(&d->why);
        TRY(status);
    }
    return ST_OK;
}

void d3_explain_damage(struct image_file file, uint32_t index, struct error *err) {
    struct error cause = *err;
    bool is_png = strcmp(image_format_name(file), "PNG") == 0;
    error_set(err, ST_INVALID, "images[%u]: the image %s (%s)", index,
              is_png ? "failed the integrity check" : "could not be decoded", cause.text);
}
