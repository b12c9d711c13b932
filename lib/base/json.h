/* json.h: typed reading of jansson objects, for config files and requests alike.
 *
 * A key that is absent or null takes the fallback. The first wrong type or range is kept in the
 * reader's error, which names the field; later reads return their fallbacks, so a caller reads
 * everything and checks once. A reader borrows its object. One thread at a time. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "lib/base/error.h"

/* Loads the object in dir/name into *out, which the caller releases. ST_NOT_FOUND if absent. */
enum status json_read_file(const char *dir, const char *name, json_t **out, struct error *err);

struct fields {
    const json_t *object; /* NULL reads as an empty object */
    struct error *err;    /* its code must start as ST_OK */
    char path[96];        /* put before keys in messages: "" or "text_config." */
};

/* The nested object under `key`, sharing the error. */
struct fields fields_child(const struct fields *f, const char *key);
/* The value as it is; NULL if absent or null. */
json_t *fields_get(const struct fields *f, const char *key);
/* Records "<path><key> <complaint>" as ST_INVALID unless an error is already held. */
void fields_fail(const struct fields *f, const char *key, const char *fmt, ...)
    __attribute__((format(printf, 3, 4)));
/* Fails if the key is absent or null. */
void fields_require(const struct fields *f, const char *key);

/* A whole number may be written as 3.0. */
int64_t fields_int(const struct fields *f, const char *key, int64_t min, int64_t max,
                   int64_t fallback);
double fields_number(const struct fields *f, const char *key, double min, double max,
                     double fallback);
bool fields_bool(const struct fields *f, const char *key, bool fallback);
const char *fields_string(const struct fields *f, const char *key, const char *fallback);
json_t *fields_array(const struct fields *f, const char *key); /* NULL if absent */
