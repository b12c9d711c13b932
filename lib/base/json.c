#include "lib/base/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/file.h"
#include "lib/base/mem.h"

enum status json_read_file(const char *dir, const char *name, json_t **out, struct error *err) {
    char *path = xasprintf("%s/%s", dir, name);
    struct buf text = {0};
    *out = NULL;
    enum status status = file_read(path, &text, err);
    if (status == ST_OK) {
        json_error_t why;
        *out = json_loadb(text.data, text.len, JSON_ALLOW_NUL, &why);
        /* tokenizer_config.json often holds a model_max_length of 10^30. */
        if (!*out && json_error_code(&why) == json_error_numeric_overflow)
            *out = json_loadb(text.data, text.len, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &why);
        if (!*out) {
            status = error_set(err, ST_INVALID, "%s, line %d: %s", path, why.line, why.text);
        } else if (!json_is_object(*out)) {
            json_decref(*out);
            *out = NULL;
            status = error_set(err, ST_INVALID, "%s must hold a JSON object", path);
        }
    }
    buf_free(&text);
    free(path);
    return status;
}

json_t *fields_get(const struct fields *f, const char *key) {
    json_t *value = json_object_get(f->object, key);
    return json_is_null(value) ? NULL : value;
}

void fields_fail(const struct fields *f, const char *key, const char *fmt, ...) {
    if (f->err->code != ST_OK)
        return;
    char complaint[sizeof f->err->text];
    va_list args;
    va_start(args, fmt);
    vsnprintf(complaint, sizeof complaint, fmt, args);
    va_end(args);
    error_set(f->err, ST_INVALID, "%s%s %s", f->path, key, complaint);
}

void fields_require(const struct fields *f, const char *key) {
    if (!fields_get(f, key))
        fields_fail(f, key, "is required");
}

static json_t *expect(const struct fields *f, const char *key, json_type type, const char *what) {
    json_t *value = fields_get(f, key);
    if (!value || json_typeof(value) == type)
        return value;
    fields_fail(f, key, "must be %s", what);
    return NULL;
}

struct fields fields_child(const struct fields *f, const char *key) {
    struct fields child = {.object = expect(f, key, JSON_OBJECT, "an object"), .err = f->err};
    snprintf(child.path, sizeof child.path, "%.60s%.32s.", f->path, key);
    return child;
}

int64_t fields_int(const struct fields *f, const char *key, int64_t min, int64_t max,
                   int64_t fallback) {
    const json_t *value = fields_get(f, key);
    if (!value)
        return fallback;
    double real = json_real_value(value);
    if (json_is_integer(value) ||
        (json_is_real(value) && real == floor(real) && fabs(real) < 0x1p63)) {
        int64_t n = json_is_integer(value) ? json_integer_value(value) : (int64_t)real;
        if (n >= min && n <= max)
            return n;
    }
    fields_fail(f, key, "must be an integer from %" PRId64 " to %" PRId64, min, max);
    return fallback;
}

double fields_number(const struct fields *f, const char *key, double min, double max,
                     double fallback) {
    const json_t *value = fields_get(f, key);
    if (!value)
        return fallback;
    double x = json_number_value(value);
    if (json_is_number(value) && x >= min && x <= max)
        return x;
    fields_fail(f, key, "must be a number from %g to %g", min, max);
    return fallback;
}

bool fields_bool(const struct fields *f, const char *key, bool fallback) {
    const json_t *value = fields_get(f, key);
    if (json_is_boolean(value))
        return json_is_true(value);
    if (value)
        fields_fail(f, key, "must be true or false");
    return fallback;
}

const char *fields_string(const struct fields *f, const char *key, const char *fallback) {
    const json_t *value = expect(f, key, JSON_STRING, "a string");
    return value ? json_string_value(value) : fallback;
}

json_t *fields_array(const struct fields *f, const char *key) {
    return expect(f, key, JSON_ARRAY, "an array");
}
