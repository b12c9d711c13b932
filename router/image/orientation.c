#include "router/image/orientation.h"

#include <string.h>

#include "lib/base/macros.h"
#include "router/image/format.h"

enum { TAG_ORIENTATION = 0x0112, TYPE_SHORT = 3, TYPE_LONG = 4, ENTRY_BYTES = 12 };

uint32_t tiff_number(const uint8_t *tiff, size_t len, unsigned tag) {
    if (len < 8 || (memcmp(tiff, "MM\0*", 4) != 0 && memcmp(tiff, "II*\0", 4) != 0))
        return 0;
    bool big = tiff[0] == 'M';
    size_t at = read_unsigned(tiff + 4, 4, big);
    if (at > len - 2)
        return 0;
    uint32_t entries = read_unsigned(tiff + at, 2, big);
    for (at += 2; entries > 0 && len - at >= ENTRY_BYTES; entries--, at += ENTRY_BYTES) {
        uint32_t type = read_unsigned(tiff + at + 2, 2, big);
        if (read_unsigned(tiff + at, 2, big) == tag && (type == TYPE_SHORT || type == TYPE_LONG))
            return read_unsigned(tiff + at + 8, type == TYPE_SHORT ? 2 : 4, big);
    }
    return 0;
}

unsigned orientation_from_exif(const uint8_t *tiff, size_t len) {
    uint32_t value = tiff_number(tiff, len, TAG_ORIENTATION);
    return value >= 1 && value <= 8 ? value : 1;
}

struct image_size orientation_upright_size(struct image_size stored, unsigned orientation) {
    return orientation >= 5 ? (struct image_size){stored.height, stored.width} : stored;
}

void orientation_apply(const struct image *stored, unsigned orientation, uint8_t *upright) {
    /* Whether the stored picture is read from its right, and from its bottom. */
    static const bool from_right[9] = {[2] = true, [3] = true, [7] = true, [8] = true};
    static const bool from_bottom[9] = {[3] = true, [4] = true, [6] = true, [7] = true};
    const uint8_t *corner = stored->pixels;
    ptrdiff_t across = 3, down = (ptrdiff_t)stored->size.width * 3;
    if (from_right[orientation]) {
        corner += across * (stored->size.width - 1);
        across = -across;
    }
    if (from_bottom[orientation]) {
        corner += down * (stored->size.height - 1);
        down = -down;
    }
    ptrdiff_t x_step = orientation >= 5 ? down : across, y_step = orientation >= 5 ? across : down;

    /* Narrow bands keep the stored rows that a quarter turn reads in the cache. */
    struct image_size size = orientation_upright_size(stored->size, orientation);
    uint32_t band = orientation >= 5 ? 64 : size.width;
    for (uint32_t left = 0; left < size.width; left += band) {
        uint32_t right = MIN(left + band, size.width);
        for (uint32_t y = 0; y < size.height; y++) {
            uint8_t *row = upright + (size_t)y * size.width * 3;
            for (uint32_t x = left; x < right; x++)
                memcpy(row + (size_t)x * 3, corner + y * y_step + x * x_step, 3);
        }
    }
}
