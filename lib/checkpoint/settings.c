#include "lib/checkpoint/settings.h"

#include <stdio.h>
#include <string.h>

#include "lib/base/buf.h"

uint32_t setting_count(const struct fields *f, const char *key, uint32_t max, uint32_t fallback) {
    return (uint32_t)fields_int(f, key, 1, max, fallback);
}

uint32_t setting_width(const struct fields *f, const char *key, uint32_t max, uint32_t fallback) {
    uint32_t width = setting_count(f, key, max, fallback);
    if (width % 8 || width > max)
        fields_fail(f, key, "is %u; only multiples of 8 up to %u are supported", width, max);
    return width;
}

static int choose(const struct fields *f, const char *key, const char *value,
                  const char *const *choices) {
    for (int i = 0; choices[i]; i++)
        if (strcmp(value, choices[i]) == 0)
            return i;
    struct buf list = {0};
    for (int i = 0; choices[i]; i++)
        buf_printf(&list, "%s%s", i ? ", " : "", choices[i]);
    fields_fail(f, key, "is '%s', which is not supported (supported: %s)", value, list.data);
    buf_free(&list);
    return 0;
}

int setting_choice(const struct fields *f, const char *key, const char *const *choices) {
    return choose(f, key, fields_string(f, key, choices[0]), choices);
}

int setting_entry(const struct fields *f, const char *key, uint32_t index,
                  const char *const *choices, int fallback) {
    const json_t *list = fields_array(f, key);
    if (!list)
        return fallback;
    const char *value = json_string_value(json_array_get(list, index));
    char name[64];
    snprintf(name, sizeof name, "%s[%u]", key, index);
    return choose(f, name, value ? value : "", choices);
}

const char *setting_name(const struct fields *f, const char *key, size_t index) {
    const char *name = json_string_value(json_array_get(fields_array(f, key), index));
    if (!name)
        fields_fail(f, key, "must hold only names");
    return name ? name : "";
}

void setting_only(const struct fields *f, const char *key, const char *supported) {
    setting_choice(f, key, (const char *const[]){supported, NULL});
}

void setting_off(const struct fields *f, const char *key) {
    if (fields_bool(f, key, false))
        fields_fail(f, key, "is true, which is not supported");
}

void setting_unset(const struct fields *f, const char *key) {
    const json_t *value = fields_get(f, key);
    bool container = json_is_object(value) || json_is_array(value);
    if (container ? json_object_size(value) + json_array_size(value) > 0
                  : value && !json_is_false(value))
        fields_fail(f, key, "is set, which is not supported");
}
