/* Tells formats apart by their first bytes. */
#include <string.h>
#include <strings.h>

#include "lib/base/macros.h"
#include "router/image/format.h"

enum { OPENING_BYTES = 1024 }; /* where a brand or a tag is looked for */

#define BYTES(literal) literal, sizeof(literal) - 1

static const struct signature {
    const char *name;
    size_t offset;
    const char *bytes;
    size_t len;
    const struct image_format *format; /* NULL: known only so that the refusal can name it */
} SIGNATURES[] = {
    {"PNG", 0, BYTES("\x89PNG\r\n\x1a\n"), &FORMAT_PNG},
    {"JPEG", 0, BYTES("\xff\xd8\xff"), &FORMAT_JPEG},
    {"WEBP", 8, BYTES("WEBP"), &FORMAT_WEBP},
    {"GIF", 0, BYTES("GIF87a"), &FORMAT_GIF},
    {"GIF", 0, BYTES("GIF89a"), &FORMAT_GIF},
    {"TIFF", 0, BYTES("II*\0"), NULL},
    {"TIFF", 0, BYTES("MM\0*"), NULL},
    {"TIFF", 0, BYTES("II+\0"), NULL},
    {"TIFF", 0, BYTES("MM\0+"), NULL},
    {"BMP", 0, BYTES("BM"), NULL},
    {"ICO", 0, BYTES("\0\0\1\0"), NULL},
    {"PSD", 0, BYTES("8BPS"), NULL},
    {"JPEG2000", 4, BYTES("jP  \r\n"), NULL},
    {"JPEG2000", 0, BYTES("\xff\x4f\xff\x51"), NULL},
    {"JPEG XL", 4, BYTES("JXL \r\n"), NULL},
    {"JPEG XL", 0, BYTES("\xff\x0a"), NULL},
    {"PDF", 0, BYTES("%PDF"), NULL},
};

static const struct signature *find_signature(struct image_file file) {
    for (const struct signature *s = SIGNATURES; s < SIGNATURES + COUNT_OF(SIGNATURES); s++)
        if (file.len >= s->offset + s->len && memcmp(file.data + s->offset, s->bytes, s->len) == 0)
            return s;
    return NULL;
}

/* ISO media files begin with a list of brands, of which the first is often a general one. */
static const char *media_name(struct image_file file) {
    if (file.len < 12 || memcmp(file.data + 4, "ftyp", 4) != 0)
        return NULL;
    size_t len = MIN(MIN(read_unsigned(file.data, 4, true), file.len), OPENING_BYTES);
    if (memmem(file.data, len, BYTES("avif")) || memmem(file.data, len, BYTES("avis")))
        return "AVIF";
    static const char *const heif_brands[] = {"hei", "hev", "mif1", "msf1"};
    for (size_t i = 0; i < COUNT_OF(heif_brands); i++)
        if (memmem(file.data, len, heif_brands[i], strlen(heif_brands[i])))
            return "HEIC";
    return "MP4";
}

/* Declarations and comments may come before the first tag. */
static const char *markup_name(struct image_file file) {
    const char *text = (const char *)file.data;
    for (size_t at = 0; at + 5 <= MIN(file.len, OPENING_BYTES); at++) {
        if (strncasecmp(text + at, BYTES("<svg")) == 0)
            return "SVG";
        if (strncasecmp(text + at, BYTES("<html")) == 0)
            return "HTML";
    }
    return NULL;
}

const char *image_format_name(struct image_file file) {
    const struct signature *s = find_signature(file);
    if (!s)
        return media_name(file) ? media_name(file) : markup_name(file);
    struct stored_image stored = {0};
    if (s->format == &FORMAT_JPEG &&
        s->format->describe(file, &stored, &(struct error){0}) == ST_OK)
        return stored.animated ? "MPO" : s->name;
    return s->name;
}

const struct image_format *format_find(struct image_file file, struct error *err) {
    const struct signature *s = find_signature(file);
    if (s && s->format)
        return s->format;
    const char *name = image_format_name(file);
    if (name)
        error_set(err, ST_INVALID, "%s is not supported; send PNG, JPEG, WebP or GIF", name);
    else
        error_set(err, ST_INVALID, "its %zu bytes are not a PNG, JPEG, WebP or GIF file", file.len);
    return NULL;
}
