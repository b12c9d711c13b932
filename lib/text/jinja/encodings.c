/* The encodings that json.loads finds by itself. iconv would need modules that a container lacks.
 */
#include "lib/text/jinja/loads.h"

struct encoding {
    size_t width, mark_bytes;
    bool big_endian;
};

/* Without a byte order mark it shows in the zeros, since JSON begins with ASCII. */
static struct encoding detect(const uint8_t *b, size_t len) {
    if (len >= 4 && (memcmp(b, "\0\0\xFE\xFF", 4) == 0 || memcmp(b, "\xFF\xFE\0\0", 4) == 0))
        return (struct encoding){4, 4, b[0] == 0};
    if (len >= 2 && (memcmp(b, "\xFE\xFF", 2) == 0 || memcmp(b, "\xFF\xFE", 2) == 0))
        return (struct encoding){2, 2, b[0] == 0xFE};
    if (len >= 3 && memcmp(b, "\xEF\xBB\xBF", 3) == 0)
        return (struct encoding){1, 3, false};
    if ((len != 2 && len < 4) || (b[0] && b[1]))
        return (struct encoding){1, 0, false};
    bool narrow = len == 2 || (b[0] ? b[2] || b[3] : b[1]);
    return (struct encoding){narrow ? 2 : 4, 0, b[0] == 0};
}

static _Noreturn void refuse(struct vm *vm, const char *codec, const uint8_t *bytes, size_t at,
                             size_t count, const char *why) {
    if (count == 1)
        error_set(vm->job.err, ST_INVALID,
                  "'%s' codec can't decode byte 0x%02x in position %zu: %s", codec, bytes[at], at,
                  why);
    else
        error_set(vm->job.err, ST_INVALID, "'%s' codec can't decode bytes in position %zu-%zu: %s",
                  codec, at, at + count - 1, why);
    job_abandon(&vm->job);
}

static struct span check_utf8(struct vm *vm, const char *text, size_t len) {
    size_t at = utf8_valid_prefix(text, len);
    if (at == len)
        return (struct span){.text = text, .len = len};
    const uint8_t *bytes = (const uint8_t *)text;
    int bad = -utf8_decode(text + at, len - at, &(uint32_t){0});
    if (bad == 0)
        refuse(vm, "utf-8", bytes, at, len - at, "unexpected end of data");
    refuse(vm, "utf-8", bytes, at, (size_t)bad,
           bytes[at] < 0xC2 || bytes[at] > 0xF4 ? "invalid start byte"
                                                : "invalid continuation byte");
}

static uint32_t unit_at(const uint8_t *at, struct encoding e) {
    uint32_t unit = 0;
    for (size_t i = 0; i < e.width; i++)
        unit = unit << 8 | at[e.big_endian ? i : e.width - 1 - i];
    return unit;
}

static struct span convert(struct vm *vm, const uint8_t *bytes, size_t len, struct encoding e) {
    static const char *const codecs[] = {"utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"};
    const char *codec = codecs[e.width - 2 + e.big_endian];
    char *text = job_alloc(&vm->job, len / 2, 3), *to = text;
    for (size_t at = e.mark_bytes; at < len; at += e.width) {
        if (len - at < e.width)
            refuse(vm, codec, bytes, at, len - at, "truncated data");
        uint32_t c = unit_at(bytes + at, e);
        uint32_t joined =
            e.width == 2 && len - at >= 4 ? join_surrogates(c, unit_at(bytes + at + 2, e)) : 0;
        if (c > 0x10FFFF)
            refuse(vm, codec, bytes, at, e.width, "code point not in range(0x110000)");
        if (!joined && is_surrogate(c))
            refuse(vm, codec, bytes, at, e.width, "a lone surrogate");
        to += utf8_encode(joined ? joined : c, to);
        at += joined ? 2 : 0;
    }
    return (struct span){.text = text, .len = (size_t)(to - text)};
}

struct span decode_json(struct vm *vm, const char *bytes, size_t len, bool strict) {
    struct encoding e =
        strict ? (struct encoding){.width = 1} : detect((const uint8_t *)bytes, len);
    if (e.width == 1)
        return check_utf8(vm, bytes + e.mark_bytes, len - e.mark_bytes);
    return convert(vm, (const uint8_t *)bytes, len, e);
}
