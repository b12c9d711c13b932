/* cors.h: which web pages of other origins may call the server. Read-only once opened. */
#pragma once

#include <stdbool.h>

#include "lib/base/error.h"

/* Each list is JSON, as vLLM takes it, or words with commas between, and "*" in it is any. */
struct cors_config {
    const char *origins; /* NULL for none */
    const char *methods, *headers;
    bool credentials;
};

/* The lists as header values. */
struct cors {
    char *origins, *methods, *headers;
    bool credentials;
};

/* The error names the flag. Close it after a failure too. */
enum status cors_open(struct cors *cors, const struct cors_config *config, struct error *err);
void cors_close(struct cors *cors);

bool cors_allows(const struct cors *cors, const char *origin);

typedef void cors_header_sink(void *context, const char *name, const char *value);

/* Gives the headers that any reply needs. `origin` is the request's, or "". */
void cors_mark_reply(const struct cors *cors, const char *origin, cors_header_sink *add,
                     void *context);
/* Gives those that answer an allowed origin's preflight too, from what it asked for. */
void cors_mark_preflight(const struct cors *cors, const char *method, const char *headers,
                         cors_header_sink *add, void *context);
