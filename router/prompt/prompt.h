/* prompt.h: from a chat, a raw prompt or token ids, with their image files, to exactly the tokens
 * that the model reads and the tiles that fill them. Planning reads image headers and no pixels;
 * tiling_cut makes a picture's tiles afterwards, as often as they are needed.
 *
 * A builder is read-only once open, so any number of threads may plan at once. No I/O after open.
 */
#pragma once

#include "lib/checkpoint/checkpoint.h"
#include "router/image/tiling.h"
#include "router/prompt/limits.h"

struct tokenizer;
struct prompt_builder;

/* The flags of the same names; NULL where one was not given. */
struct prompt_options {
    const char *chat_template;                /* a file */
    const char *default_chat_template_kwargs; /* a JSON object */
    const char *mm_processor_kwargs;          /* a JSON object */
};

/* From generation_config.json. A setting that it leaves out is off, and temperature is 1. */
struct sampling_defaults {
    double temperature, top_p, min_p, repetition_penalty;
    uint32_t top_k;
};

struct prompt_model {
    const struct tokenizer *tokenizer;
    bool takes_pictures;
    bool three_planes; /* a position is a time, a height and a width, which pictures set apart */
    /* The token whose embedding a picture's row replaces, or -1. A language-only checkpoint may
     * have one; in its prompts it is an ordinary token. */
    int32_t placeholder_id;
    uint32_t hidden_size; /* the width of an embedding */
    uint32_t vocab_size;  /* rows of the embedding table; the tokenizer may have fewer */
    uint32_t max_context; /* max_position_embeddings */
    const uint32_t *stop_tokens;
    uint32_t n_stop_tokens; /* at most PROMPT_MAX_STOP_TOKENS */
    struct sampling_defaults sampling;
};

enum { PROMPT_MAX_STOP_TOKENS = 16 };

/* Keeps nothing of `ckpt` or `options`. NULL on failure. A checkpoint with no chat template opens,
 * and only its chats are refused. */
struct prompt_builder *prompt_builder_open(const struct checkpoint *ckpt,
                                           const struct prompt_options *options, struct error *err);
void prompt_builder_close(struct prompt_builder *b); /* accepts NULL */
const struct prompt_model *prompt_builder_model(const struct prompt_builder *b);

enum prompt_kind {
    PROMPT_CHAT,   /* a special token spelled in any of the chat's strings is plain text */
    PROMPT_TEXT,   /* special tokens are themselves; one placeholder token for each image */
    PROMPT_TOKENS, /* one placeholder for each image, or else all of them already widened */
};

/* The JSON values may be NULL, but for `messages`. */
struct prompt_chat {
    /* Each has a `role`; its `content` is a string, null, or a list of {"type":"text","text":...}
     * and {"type":"image"}. Other keys reach the template as they are. The builder gives the
     * content whichever of the two forms the family's templates read. */
    const json_t *messages;
    const json_t *tools;
    const json_t *template_kwargs;
    bool add_generation_prompt, continue_final_message;
};

/* Everything is borrowed for the call, and left unchanged. */
struct prompt_request {
    enum prompt_kind kind;
    struct prompt_chat chat;

    const char *text;
    size_t text_len;
    bool add_special_tokens; /* to `text`: the tokenizer's own, such as a leading BOS */

    const uint32_t *tokens;
    size_t n_tokens;

    const struct image_file *images;     /* in the order of their placeholders */
    const struct picture_limits *limits; /* of each, over the request's; or NULL */
    uint32_t n_images;
    const json_t *mm_processor_kwargs; /* NULL, or each key is honoured or refused by name */
    /* NULL, or a prompt with the same pictures and settings, which spares reading their headers. */
    const struct prompt *same_pictures;

    uint32_t max_tokens;       /* the longest prompt allowed */
    uint64_t max_image_pixels; /* in one image */
};

/* Tokens [start, start + rows) take their embeddings from one tile. */
struct prompt_span {
    uint32_t start, rows;
    uint32_t picture; /* its index among the request's images */
    struct image_size tile;
    uint32_t patches; /* what the tile costs an encoder */
};

struct prompt_picture {
    struct image_size original, resized;
    uint64_t cut_bytes; /* to reserve before tiling_cut */
    struct tiling tiling;
    uint32_t first_span, n_spans; /* tile i of tiling_cut belongs to span first_span + i */
};

struct prompt {
    uint32_t *tokens;
    /* Time, height and width for each token in turn; NULL if each is the token's index. Decoding
     * goes on from the largest of them plus one. */
    uint32_t *positions;
    struct prompt_span *spans; /* in order, not overlapping */
    struct prompt_picture *pictures;
    uint32_t n_tokens, n_spans, n_pictures;
};

/* The client's mistakes are ST_INVALID, a prompt past max_tokens among them, or ST_TOO_LARGE for an
 * image past max_image_pixels. Messages count images from 1. The prompt may be empty. On failure
 * *out is {0}. */
enum status prompt_plan(const struct prompt_builder *b, const struct prompt_request *request,
                        struct prompt *out, struct error *err);
/* Leaves the prompt {0}, and accepts that. */
void prompt_free(struct prompt *prompt);
