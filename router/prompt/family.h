/* family.h: what differs between model families in building a prompt. Constant tables of pure
 * functions, so any thread may use them. */
#pragma once

#include "lib/base/buf.h"
#include "lib/base/json.h"
#include "router/prompt/prompt.h"

enum { FAMILY_MARKERS = 5 };

/* The checkpoint's image settings, under those of the command line, under those of a request. */
struct picture_settings {
    enum resample_filter filter;
    uint32_t tile, patch;  /* a side of each, in pixels */
    uint32_t fold;         /* fold x fold patches make one row */
    bool split;            /* false: one tile a picture */
    uint32_t max_tiles;    /* not counting the thumbnail */
    uint32_t longest_edge; /* that a picture is first resized to */
    struct picture_limits limits;
    uint32_t grain;                   /* a crop's sides are multiples of this many patches */
    bool numbered;                    /* a picture's index is written before it */
    uint32_t markers[FAMILY_MARKERS]; /* the ids of the tokens that frame crops */
};

struct spelling {
    const struct picture_settings *settings;
    const struct tiling *tiling;
    const char *placeholder;
    uint32_t index; /* among the prompt's pictures */
};

struct picture_rules {
    /* The defaults of the family's classes in transformers. */
    struct picture_settings defaults;
    uint32_t max_aspect; /* a picture's long side over its short one; 0 is no limit */
    /* The settings that mm_processor_kwargs may hold, ending in NULL. */
    const char *const *kwargs;
    /* Tokens that `spell` needs besides the placeholder, ending in NULL. */
    const char *const *tokens;

    /* Lays what config.json says of the tower over `s`. */
    void (*read_tower)(const struct fields *config, struct picture_settings *s);
    /* Lays the settings that `f` holds over `s`. */
    void (*read)(const struct fields *f, struct picture_settings *s);
    struct tiling (*tile)(const struct picture_settings *s, struct image_size size);
    /* Changes the settings that gave `t`, a grid of several tiles, toward fewer. NULL if a picture
     * is one tile of any size, and `tile` keeps to the limits itself. */
    void (*drop_tiles)(struct picture_settings *s, const struct tiling *t);
    /* Appends the text that replaces a picture's placeholder, with one placeholder a tile. */
    void (*spell)(const struct spelling *picture, struct buf *out);
    /* Fills in the positions of a prompt that is otherwise complete. NULL if they only count up. */
    void (*place)(const struct picture_settings *s, struct prompt *prompt);
};

/* How the family's chat templates want a message's content. */
enum content_form { CONTENT_AS_SENT, CONTENT_STRING, CONTENT_PARTS };

struct family {
    const char *text_config; /* where config.json nests the text model's settings, or NULL */
    enum content_form content;
    const struct picture_rules *pictures; /* NULL for a text model */
    bool three_planes;
    bool chatml; /* has ChatML's two stop tokens and its placeholder, whatever the configs name */
};

extern const struct family FAMILY_COMMAND_A, FAMILY_LLAMA, FAMILY_MINICPM_V4_6, FAMILY_MINICPM_V4_7,
    FAMILY_QWEN3_5, FAMILY_QWEN3_5_TEXT, FAMILY_SMOLVLM;

/* NULL on failure, with a message that lists the supported types. */
const struct family *family_find(const char *model_type, struct error *err);

/* Tiles a picture within its own limits, laid over those of the settings. Fails for a limit that
 * the family cannot meet. In limits.c. */
enum status family_tile(const struct picture_rules *rules, struct picture_settings s,
                        struct picture_limits own, struct image_size size, struct tiling *out,
                        struct error *err);
/* For `drop_tiles`, where `tile` reads max_tiles. */
void family_drop_tile(struct picture_settings *s, const struct tiling *t);
/* For `kwargs`, where `read` calls picture_limits_read. */
#define FAMILY_LIMITS "max_pixels", "max_tiles", "min_pixels"

/* For `read_tower`, where the tower takes squares of one size. */
void family_read_square_tower(const struct fields *config, const char *fold_key,
                              struct picture_settings *s);
/* For `read`: fails unless f[key], if it is there, is what config.json has. */
void family_check_same(const struct fields *f, const char *key, uint32_t wanted);
/* For `read`: fails unless f[key][side], if it is there, is the tower's tile size. */
void family_check_tile(const struct fields *f, const char *key, const char *side, uint32_t tile);
