#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "tests/fuzz/fuzz.h"

enum { KEPT_MEMBERS = 4096, STRING_GROWTH = 32 };

#define ODD_VALUES                                                                                 \
    "[null, true, false, 0, 1, -1, 2, 3, 255, 256, 65536, 2147483647, 2147483648, 4294967295, "    \
    "4294967296, 9223372036854775807, -9223372036854775808, 0.5, -0.0, 1e-320, 1e19, 1e308, "      \
    "-1e308, \"\", \" \", \"\\u0000\", \"a\\u0000b\", \"\\ud83d\\ude00\", [], {}, [[]], [null], "  \
    "[\"\"], [{}], {\"\": {}}]"

/* A value, and the container that holds it. */
struct spot {
    json_t *parent, *value;
    const char *key; /* NULL in an array */
    size_t index;
};

static struct {
    uint64_t seed, drawn;
    json_t *odd;
    json_t *kept; /* [key, value] pairs from earlier inputs */
} state;

static size_t below(size_t limit) {
    return rng_at(state.seed, state.drawn++) % limit;
}

/* Leaves each of the values seen equally likely to be *chosen. */
static void choose(struct spot here, size_t *seen, struct spot *chosen) {
    if (here.parent && below(++*seen) == 0)
        *chosen = here;
    const char *key;
    json_t *value;
    size_t index;
    json_object_foreach(here.value, key, value)
        choose((struct spot){here.value, value, key, 0}, seen, chosen);
    json_array_foreach(here.value, index, value)
        choose((struct spot){here.value, value, NULL, index}, seen, chosen);
}

static struct spot any_spot(json_t *root) {
    struct spot chosen = {0};
    choose((struct spot){.value = root}, &(size_t){0}, &chosen);
    return chosen;
}

static void keep(struct spot spot) {
    json_array_append_new(state.kept,
                          json_pack("[so]", spot.key ? spot.key : "", json_deep_copy(spot.value)));
    if (json_array_size(state.kept) > KEPT_MEMBERS)
        json_array_remove(state.kept, below(KEPT_MEMBERS));
}

static json_t *any_of(const json_t *list) {
    return json_array_get(list, below(json_array_size(list)));
}

static void replace(struct spot spot, json_t *value) {
    if (spot.key)
        json_object_set_new(spot.parent, spot.key, value);
    else
        json_array_set_new(spot.parent, spot.index, value);
}

static void graft(json_t *container) {
    const json_t *pair = any_of(state.kept);
    json_t *value = json_deep_copy(json_array_get(pair, 1));
    if (json_is_object(container))
        json_object_set_new(container, json_string_value(json_array_get(pair, 0)), value);
    else
        json_array_append_new(container, value);
}

static void nudge(struct spot spot) {
    if (json_is_number(spot.value)) {
        uint64_t near = (uint64_t)json_integer_value(spot.value) + below(17) - 8;
        replace(spot, json_integer((json_int_t)near));
    } else if (json_is_string(spot.value)) {
        size_t len = json_string_length(spot.value);
        uint8_t *text = memcpy(xmalloc(len + STRING_GROWTH), json_string_value(spot.value), len);
        json_string_setn(spot.value, (char *)text,
                         LLVMFuzzerMutate(text, len, len + STRING_GROWTH));
        free(text);
    } else if (json_array_size(spot.value)) {
        json_array_append_new(spot.value, json_deep_copy(any_of(spot.value)));
    } else {
        graft(spot.value);
    }
}

static void change(json_t *root, struct spot spot) {
    switch (below(8)) {
    case 0:
        replace(spot, json_deep_copy(any_of(state.odd)));
        break;
    case 1:
        replace(spot, json_deep_copy(json_array_get(any_of(state.kept), 1)));
        break;
    case 2:
        replace(spot, json_deep_copy(any_spot(root).value));
        break;
    case 3:
        graft(spot.parent);
        break;
    case 4:
        (void)(spot.key ? json_object_del(spot.parent, spot.key)
                        : json_array_remove(spot.parent, spot.index));
        break;
    default:
        nudge(spot);
    }
}

/* NULL if the text has no value to change. */
static char *mutate_text(const uint8_t *text, size_t len) {
    json_t *root = json_loadb((const char *)text, len, JSON_ALLOW_NUL, NULL);
    struct spot spot = any_spot(root);
    char *changed = NULL;
    if (spot.parent) {
        keep(any_spot(root));
        change(root, spot);
        changed = json_dumps(root, JSON_COMPACT);
    }
    json_decref(root);
    return changed;
}

size_t fuzz_mutate_json(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    if (!state.odd) {
        state.odd = json_loads(ODD_VALUES, JSON_ALLOW_NUL, NULL);
        state.kept = json_array();
    }
    state.seed = seed;
    uint8_t *begin = memchr(data, '{', size);
    size_t len = begin ? strnlen((char *)begin, size - (size_t)(begin - data)) : 0;
    char *changed = begin && below(6) ? mutate_text(begin, len) : NULL;
    size_t new_len = changed ? strlen(changed) : 0, new_size = size - len + new_len;
    if (changed && new_size <= max_size) {
        memmove(begin + new_len, begin + len, size - (size_t)(begin + len - data));
        memcpy(begin, changed, new_len); /* NOLINT(bugprone-not-null-terminated-result) */
    } else {
        new_size = LLVMFuzzerMutate(data, size, max_size);
    }
    free(changed);
    return new_size;
}
