/* openai.h: what OpenAI's chat and completions dialects have in common. */
#pragma once

#include "router/api/dialect.h"

enum { OPENAI_MAX_TOP_LOGPROBS = 20, OPENAI_MAX_CHOICES = 128 };

/* The settings, and how the reply is to be sent. */
void openai_read_options(struct request *r, const struct fields *f);

struct openai_shape {
    const char *id_prefix, *object, *chunk_object;
    bool prompt_ids_in_choice;
    /* One key of the choice, with its value. */
    void (*write_text)(struct reply *reply);
    /* NULL, or the same for a piece that only opens one of several streamed choices. */
    void (*write_opening)(struct reply *reply);
    /* The value of the choice's "logprobs". */
    void (*write_logprobs)(struct reply *reply);
};

/* A dialect's `write`. */
void openai_write(struct reply *reply, const struct openai_shape *shape);
/* A dialect's `write_error`. */
void openai_write_error(struct reply *reply, const struct error *err);
void openai_write_error_object(struct buf *out, int status, const char *message);
