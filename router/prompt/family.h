/* family.h: what differs between model families in building a prompt. Constant tables of pure
 * functions, so any thread may use them. */
#pragma once

#include "lib/base/buf.h"
#include "lib/base/json.h"
#include "router/image/tiling.h"

/* The checkpoint's image settings, under those of the command line, under those of a request. */
struct picture_settings {
    enum resample_filter filter;
    uint32_t tile, patch;  /* a side of each, in pixels */
    uint32_t fold;         /* fold x fold patches make one row */
    bool split;            /* false: one tile a picture */
    uint32_t max_tiles;    /* not counting the thumbnail */
    uint32_t longest_edge; /* that a picture is first resized to */
};

struct picture_rules {
    /* The defaults of the family's classes in transformers. */
    struct picture_settings defaults;
    const char *fold_key; /* in config.json */
    /* The settings that mm_processor_kwargs may hold, ending in NULL. */
    const char *const *kwargs;
    /* Tokens that `spell` needs besides the placeholder, ending in NULL. */
    const char *const *tokens;

    /* Lays the settings that `f` holds over `s`. */
    void (*read)(const struct fields *f, struct picture_settings *s);
    struct tiling (*tile)(const struct picture_settings *s, struct image_size size);
    /* Appends the text that replaces a picture's placeholder, with one placeholder a tile. */
    void (*spell)(const struct tiling *tiling, const char *placeholder, struct buf *out);
};

/* How the family's chat templates want a message's content. */
enum content_form { CONTENT_AS_SENT, CONTENT_STRING, CONTENT_PARTS };

struct family {
    const char *text_config; /* where config.json nests the text model's settings, or NULL */
    enum content_form content;
    const struct picture_rules *pictures; /* NULL for a text model */
};

extern const struct family FAMILY_COMMAND_A, FAMILY_LLAMA, FAMILY_SMOLVLM;

/* NULL on failure, with a message that lists the supported types. */
const struct family *family_find(const char *model_type, struct error *err);

/* For `read`: fails unless f[key][side], if it is there, is the tower's tile size. */
void family_check_tile(const struct fields *f, const char *key, const char *side, uint32_t tile);
