#include "lib/base/utf8.h"

#include <stdbool.h>
#include <string.h>

int utf8_decode(const char *s, size_t len, uint32_t *code_point) {
    if (len == 0)
        return 0;
    const uint8_t *p = (const uint8_t *)s;
    uint8_t lead = p[0];
    if (lead < 0x80) {
        *code_point = lead;
        return 1;
    }
    if (lead < 0xC2 || lead > 0xF4)
        return -1;
    int need = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The second byte's range is what rules out overlong forms, surrogates and > U+10FFFF. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    uint32_t value = lead & (0x7FU >> need);
    for (int i = 1; i < need; i++) {
        if ((size_t)i == len)
            return 0;
        if (p[i] < low || p[i] > high)
            return -i;
        value = value << 6 | (p[i] & 0x3FU);
        low = 0x80;
        high = 0xBF;
    }
    *code_point = value;
    return need;
}

int utf8_encode(uint32_t code_point, char out[4]) {
    if (code_point < 0x80) {
        out[0] = (char)code_point;
        return 1;
    }
    int len = code_point < 0x800 ? 2 : code_point < 0x10000 ? 3 : 4;
    for (int i = len - 1; i > 0; i--, code_point >>= 6)
        out[i] = (char)(0x80 | (code_point & 0x3F));
    out[0] = (char)(0xFF00U >> len | code_point);
    return len;
}

static bool are_eight_ascii(const char *s) {
    uint64_t bytes;
    memcpy(&bytes, s, sizeof bytes);
    return !(bytes & 0x8080808080808080);
}

size_t utf8_valid_prefix(const char *s, size_t len) {
    size_t at = 0;
    while (at < len) {
        uint32_t code_point;
        int n = len - at >= 8 && are_eight_ascii(s + at)
                    ? 8
                    : utf8_decode(s + at, len - at, &code_point);
        if (n <= 0)
            break;
        at += (size_t)n;
    }
    return at;
}
