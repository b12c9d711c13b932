/* chat.h: a checkpoint's chat template with the variables that the server gives it, and the
 * rendering of one request's messages. Read-only once open, so any thread may render. */
#pragma once

#include "lib/text/marked.h"
#include "router/prompt/family.h"
#include "router/prompt/prompt.h"

struct chat {
    struct chat_template *template; /* NULL if the checkpoint has none */
    char *source;                   /* its text */
    json_t *variables;              /* the special tokens' spellings, and the default kwargs */
    enum content_form content;
};

/* `chat` starts as {0}, and is closed after a failure too. `template_file` and `default_kwargs`
 * may be NULL. */
enum status chat_open(struct chat *chat, const char *dir, const char *template_file,
                      json_t *default_kwargs, struct error *err);
void chat_close(struct chat *chat);

/* ST_TOO_LARGE if rendering passed a bound. The caller frees `out`, after a failure too. */
enum status chat_render(const struct chat *chat, const struct prompt_chat *request,
                        size_t max_bytes, struct marked *out, struct error *err);
