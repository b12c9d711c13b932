/* What the contracts' rules for pictures have in common. */
#include <stdlib.h>

#include "lib/base/base64.h"
#include "lib/base/macros.h"
#include "router/api/decision/decision.h"

/* Checking only chooses between refusals, so it gets no more than the largest picture's pixels. */
enum { MOST_CHECKED_PIXELS = 16000000 };

/* The decoder is lenient, but whatever it skips leaves the bytes short of what the length says. */
static bool decode_strictly(struct span text, void *bytes, size_t *size) {
    size_t padding = 0;
    while (padding < 2 && padding < text.len && text.text[text.len - 1 - padding] == '=')
        padding++;
    return text.len % 4 == 0 && !memchr(text.text, '-', text.len) &&
           !memchr(text.text, '_', text.len) && base64_decode(text.text, text.len, bytes, size) &&
           *size == text.len / 4 * 3 - padding;
}

enum status pictures_add(struct decision *d, struct span base64) {
    struct request *r = d->request;
    void *bytes = malloc(base64_decoded_room(base64.len));
    if (!bytes)
        return error_set(d->err, ST_NO_MEMORY, "no memory for images[%u]", r->n_images);
    size_t size;
    enum status status = decode_strictly(base64, bytes, &size)
                             ? request_add_image(r, bytes, size, d->err)
                             : ST_INVALID;
    free(bytes);
    if (status == ST_OK)
        r->images[r->n_images - 1].as_stored = true;
    return status;
}

const char *pictures_format(struct image_file file) {
    static const char *const unknown[] = {"HEIC", "HTML", "JPEG XL", "MP4", "PDF", "SVG"};
    const char *name = image_format_name(file);
    for (size_t i = 0; name && i < COUNT_OF(unknown); i++)
        if (strcmp(name, unknown[i]) == 0)
            return NULL;
    return name;
}

enum status pictures_check(const struct request *r, uint32_t count, struct error *err) {
    uint64_t pixels_left = MOST_CHECKED_PIXELS;
    for (uint32_t i = 0; i < count; i++) {
        struct image_header header;
        struct image image;
        struct error why;
        if (image_read_header(r->images[i], pixels_left, &header, &why) != ST_OK)
            break;
        pixels_left -= (uint64_t)header.size.width * header.size.height;
        enum status status = image_decode(r->images[i], &image, &why);
        if (status == ST_OK)
            free(image.pixels);
        if (status == ST_INVALID) {
            r->service->decision->contract->explain_damage(r->images[i], i, &why);
            *err = why;
            return status;
        }
    }
    return ST_OK;
}

/* Pictures are cut side by side, so the first to fail need not be the first that is damaged. */
void pictures_explain(const struct request *r, uint32_t picture, struct error *err) {
    if (err->code == ST_INVALID && pictures_check(r, picture, err) == ST_OK)
        r->service->decision->contract->explain_damage(r->images[picture], picture, err);
}
