/* JPEG through libjpeg-turbo, with the default settings that make it equal Pillow. */
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>
/* After jpeglib.h, which it needs. */
#include <jerror.h>

#include "router/image/format.h"
#include "router/image/orientation.h"

/* Encoders write about ten scans. Each costs a pass over the picture, however few its bytes. */
enum { MAX_SCANS = 64 };
enum { TAG_NUMBER_OF_IMAGES = 0xb001 };

struct reader {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    struct error *err;
    unsigned orientation; /* 0 until an EXIF segment is seen */
    uint32_t n_pictures;  /* in a multi-picture file */
    bool gain_map;        /* the second of them is one, which Pillow does not count */
};

static void on_error(j_common_ptr jpeg) {
    struct reader *r = jpeg->client_data;
    char message[JMSG_LENGTH_MAX];
    r->errors.format_message(jpeg, message);
    if (r->errors.msg_code == JERR_OUT_OF_MEMORY)
        error_set(r->err, ST_NO_MEMORY, "no memory to decode the JPEG");
    else if (r->errors.msg_code == JWRN_JPEG_EOF)
        error_set(r->err, ST_INVALID, "the JPEG is truncated");
    else
        error_set(r->err, ST_INVALID, "the JPEG cannot be decoded: %s", message);
    longjmp(r->escape, 1);
}

/* When data runs out libjpeg only warns, and makes up the rest of the picture. */
static void on_message(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER))
        on_error(jpeg);
}

static void on_progress(j_common_ptr jpeg) {
    struct reader *r = jpeg->client_data;
    if (r->jpeg.input_scan_number > MAX_SCANS) {
        error_set(r->err, ST_INVALID, "the JPEG has more than %d scans", MAX_SCANS);
        longjmp(r->escape, 1);
    }
}

/* Reads APP1 and APP2 in place. jpeg_save_markers would copy every segment, in quadratic time. */
static boolean on_segment(j_decompress_ptr jpeg) {
    struct reader *r = jpeg->client_data;
    const uint8_t *segment = jpeg->src->next_input_byte;
    size_t left = jpeg->src->bytes_in_buffer;
    size_t len = left >= 2 ? read_unsigned(segment, 2, true) : 2;
    if (len > left)
        ERREXIT(jpeg, JWRN_JPEG_EOF);
    if (!r->orientation && len >= 8 && memcmp(segment + 2, "Exif\0", 6) == 0)
        r->orientation = orientation_from_exif(segment + 8, len - 8);
    else if (len >= 6 && memcmp(segment + 2, "MPF", 4) == 0)
        r->n_pictures = tiff_number(segment + 6, len - 6, TAG_NUMBER_OF_IMAGES);
    else if (memmem(segment, len, " hdrgm:Version=\"", 16))
        r->gain_map = true;
    jpeg->src->skip_input_data(jpeg, len < 2 ? 2 : (long)len);
    return TRUE;
}

static void read_rows(struct jpeg_decompress_struct *jpeg, uint8_t *pixels) {
    jpeg_start_decompress(jpeg);
    size_t stride = (size_t)jpeg->output_width * jpeg->output_components;
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row = pixels + jpeg->output_scanline * stride;
        jpeg_read_scanlines(jpeg, &row, 1);
    }
}

/* Reads the header, and the pixels too unless they are NULL. The caller destroys r->jpeg. */
static enum status read_jpeg(struct reader *r, struct image_file file, uint8_t *pixels) {
    r->jpeg.err = jpeg_std_error(&r->errors);
    r->jpeg.client_data = r;
    r->errors.error_exit = on_error;
    r->errors.emit_message = on_message;
    r->progress.progress_monitor = on_progress;
    if (setjmp(r->escape))
        return r->err->code;
    jpeg_create_decompress(&r->jpeg);
    r->jpeg.progress = &r->progress;
    jpeg_mem_src(&r->jpeg, file.data, file.len);
    jpeg_set_marker_processor(&r->jpeg, JPEG_APP0 + 1, on_segment);
    jpeg_set_marker_processor(&r->jpeg, JPEG_APP0 + 2, on_segment);
    jpeg_read_header(&r->jpeg, TRUE);
    r->jpeg.out_color_space = r->jpeg.num_components == 4 ? JCS_CMYK : JCS_RGB;
    if (pixels)
        read_rows(&r->jpeg, pixels);
    return ST_OK;
}

/* A few rows of blocks; with several scans, every coefficient of the picture as well. */
static uint64_t scratch_bytes(struct jpeg_decompress_struct *jpeg) {
    uint64_t bytes = (uint64_t)jpeg->image_width * jpeg->num_components * 64 + 65536;
    if (!jpeg_has_multiple_scans(jpeg))
        return bytes;
    for (int c = 0; c < jpeg->num_components; c++) {
        const jpeg_component_info *plane = &jpeg->comp_info[c];
        bytes += (uint64_t)(plane->width_in_blocks + MAX_SAMP_FACTOR) *
                 (plane->height_in_blocks + MAX_SAMP_FACTOR) * sizeof(JBLOCK);
    }
    return bytes;
}

static enum status describe(struct image_file file, struct stored_image *out, struct error *err) {
    struct reader r = {.err = err};
    enum status status = read_jpeg(&r, file, NULL);
    if (status == ST_OK)
        *out = (struct stored_image){.size = {r.jpeg.image_width, r.jpeg.image_height},
                                     .orientation = r.orientation ? r.orientation : 1,
                                     .channels = r.jpeg.out_color_space == JCS_CMYK ? 4 : 3,
                                     .animated = r.n_pictures > 1 && !r.gain_map,
                                     .scratch_bytes = scratch_bytes(&r.jpeg)};
    jpeg_destroy_decompress(&r.jpeg);
    return status;
}

/* Inks are stored inverted, as Adobe's programs write them. */
static void cmyk_to_rgb(uint8_t *pixels, size_t count) {
    for (size_t i = 0; i < count; i++) {
        unsigned key = pixels[i * 4 + 3];
        for (size_t c = 0; c < 3; c++)
            pixels[i * 3 + c] = scale_sample(pixels[i * 4 + c], key);
    }
}

static enum status decode(struct image_file file, const struct stored_image *stored,
                          uint8_t *pixels, struct error *err) {
    struct reader r = {.err = err};
    enum status status = read_jpeg(&r, file, pixels);
    jpeg_destroy_decompress(&r.jpeg);
    if (status == ST_OK && stored->channels == 4)
        cmyk_to_rgb(pixels, (size_t)stored->size.width * stored->size.height);
    return status;
}

const struct image_format FORMAT_JPEG = {describe, decode};
