#include "tests/unit/router/image_files.h"

#include <png.h>
#include <stdio.h>
#include <stdlib.h>

#include <jpeglib.h>

#include "lib/base/mem.h"

struct buf make_png(struct image_size size, unsigned format, const void *samples) {
    png_image image = {
        .version = PNG_IMAGE_VERSION, .width = size.width, .height = size.height, .format = format};
    void *zeros = xcalloc(PNG_IMAGE_SIZE(image), 1);
    png_alloc_size_t len = PNG_IMAGE_PNG_SIZE_MAX(image);
    struct buf file = {0};
    if (!png_image_write_to_memory(&image, buf_reserve(&file, len), &len, 0,
                                   samples ? samples : zeros, 0, NULL))
        abort();
    buf_commit(&file, len);
    free(zeros);
    return file;
}

struct buf make_jpeg(struct image_size size, int channels, const uint8_t *samples, bool progressive,
                     struct image_file exif) {
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    unsigned char *bytes = NULL;
    unsigned long len = 0;
    jpeg_create_compress(&jpeg);
    jpeg_mem_dest(&jpeg, &bytes, &len);
    jpeg.image_width = size.width;
    jpeg.image_height = size.height;
    jpeg.input_components = channels;
    jpeg.in_color_space = channels == 1 ? JCS_GRAYSCALE : channels == 3 ? JCS_RGB : JCS_CMYK;
    jpeg_set_defaults(&jpeg);
    jpeg_set_quality(&jpeg, 100, TRUE);
    if (progressive)
        jpeg_simple_progression(&jpeg);
    jpeg_start_compress(&jpeg, TRUE);
    struct buf file = {0};
    if (exif.len > 0) {
        buf_append(&file, "Exif\0", 6);
        buf_append(&file, exif.data, exif.len);
        jpeg_write_marker(&jpeg, JPEG_APP0 + 1, (const JOCTET *)file.data, file.len);
        buf_free(&file);
    }
    for (size_t y = 0; y < size.height; y++)
        jpeg_write_scanlines(&jpeg, &(JSAMPROW){(JSAMPROW)samples + y * size.width * channels}, 1);
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    buf_append(&file, bytes, len);
    free(bytes);
    return file;
}
