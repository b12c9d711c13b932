/* picture FILE [WIDTH HEIGHT FILTER]: decodes an image file, resizes it if asked, and writes a PPM.
 * The time that each step took goes to standard error. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/mem.h"
#include "router/image/resample.h"

static enum status decode(const struct buf *bytes, struct image *image, struct error *err) {
    struct image_file file = {.data = (const uint8_t *)bytes->data, .len = bytes->len};
    struct image_header header;
    TRY(image_read_header(file, 120000000, &header, err));
    uint64_t start = clock_ns();
    TRY(image_decode(file, image, err));
    fprintf(stderr, "decode %.2f ms\n", clock_seconds(clock_ns() - start) * 1e3);
    if (header.size.width != image->size.width || header.size.height != image->size.height)
        abort();
    return ST_OK;
}

static void resize(struct image *image, char **args) {
    struct image to = {{strtoul(args[0], NULL, 10), strtoul(args[1], NULL, 10)}, NULL};
    to.pixels = xmalloc(image_bytes(to.size));
    uint64_t start = clock_ns();
    if (!resample(image, &to, (enum resample_filter)strtol(args[2], NULL, 10)))
        abort();
    fprintf(stderr, "resize %.2f ms\n", clock_seconds(clock_ns() - start) * 1e3);
    free(image->pixels);
    *image = to;
}

int main(int argc, char **argv) {
    if (argc != 2 && argc != 5) {
        fputs("usage: picture FILE [WIDTH HEIGHT FILTER]\n", stderr);
        return 2;
    }
    struct error err = {0};
    struct buf bytes = {0};
    struct image image = {0};
    bool ok = file_read(argv[1], &bytes, &err) == ST_OK && decode(&bytes, &image, &err) == ST_OK;
    buf_free(&bytes);
    if (!ok) {
        fprintf(stderr, "%s\n", err.text);
        return 1;
    }
    if (argc == 5)
        resize(&image, argv + 2);
    printf("P6 %" PRIu32 " %" PRIu32 " 255\n", image.size.width, image.size.height);
    fwrite(image.pixels, 1, image_bytes(image.size), stdout);
    free(image.pixels);
    return 0;
}
