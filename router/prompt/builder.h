/* builder.h: the inside of a prompt builder, shared by builder.c, which opens it, and prompt.c,
 * which plans with it. */
#pragma once

#include "lib/text/tokenizer.h"
#include "router/prompt/chat.h"
#include "router/prompt/chat_format.h"

struct prompt_builder {
    struct prompt_model model;
    uint32_t stop_tokens[PROMPT_MAX_STOP_TOKENS];
    const struct family *family;
    struct tokenizer *tokenizer;
    struct chat chat;
    struct chat_format format;

    /* NULL, and the rest unset, for a checkpoint with no tower. */
    const struct picture_rules *pictures;
    struct picture_settings settings;
    char *placeholder;
};

/* Lays mm_processor_kwargs, which may be NULL, over `settings`. Any thread. */
enum status builder_apply_kwargs(const struct prompt_builder *b, const json_t *kwargs,
                                 struct picture_settings *settings, struct error *err);
