/* An EXIF block or an image file, whose header must tell the truth about its pixels. */
#include <stdlib.h>

#include "router/image/orientation.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_PIXELS = 128 * 128 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    unsigned orientation = orientation_from_exif(data, size);
    REQUIRE(orientation >= 1 && orientation <= 8);

    struct image_file file = {.data = data, .len = size, .as_stored = size % 4 == 0};
    struct image_header header;
    struct image image;
    struct error err = {0};
    image_format_name(file);
    if (image_read_header(file, MAX_PIXELS, &header, &err) != ST_OK ||
        image_decode(file, &image, &err) != ST_OK) {
        fuzz_require_refusal(&err);
        return 0;
    }
    REQUIRE(image.size.width == header.size.width && image.size.height == header.size.height);
    size_t bytes = image_bytes(image.size);
    REQUIRE(bytes > 0 && bytes <= (size_t)3 * MAX_PIXELS && bytes <= header.decode_bytes);
    (void)*(volatile uint8_t *)&image.pixels[bytes - 1];
    free(image.pixels);
    return 0;
}
