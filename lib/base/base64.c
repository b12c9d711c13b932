#include "lib/base/base64.h"

#include <stdint.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "lib/base/macros.h"

void base64_encode(struct buf *out, const void *data, size_t len) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const uint8_t *in = data;
    size_t encoded = CEIL_DIV(len, 3) * 4;
    char *to = buf_reserve(out, encoded);
    for (size_t at = 0; at < len; at += 3, to += 4) {
        size_t left = len - at;
        uint32_t bits = (uint32_t)in[at] << 16 | (left > 1 ? (uint32_t)in[at + 1] << 8 : 0) |
                        (left > 2 ? in[at + 2] : 0);
        to[0] = digits[bits >> 18];
        to[1] = digits[bits >> 12 & 63];
        to[2] = (char)(left > 1 ? digits[bits >> 6 & 63] : '=');
        to[3] = (char)(left > 2 ? digits[bits & 63] : '=');
    }
    buf_commit(out, encoded);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static inline __m256i between(__m256i c, char low, char high) {
    return _mm256_and_si256(_mm256_cmpgt_epi8(c, _mm256_set1_epi8((char)(low - 1))),
                            _mm256_cmpgt_epi8(_mm256_set1_epi8((char)(high + 1)), c));
}

/* What takes characters from `low` to `high` to the values from `first` up; 0 for others. */
__attribute__((target("avx2"))) static inline __m256i shift(__m256i c, char low, char high,
                                                            int first) {
    return _mm256_and_si256(between(c, low, high), _mm256_set1_epi8((char)(first - low)));
}

/* Decodes blocks of 32 standard digits until one holds anything else; returns how many. */
__attribute__((target("avx2"))) static size_t decode_blocks(const char *text, size_t blocks,
                                                            uint8_t *out) {
    const __m256i big_endian = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(2, 1, 0, 6, 5, 4, 10, 9, 8, 14, 13, 12, 0, 0, 0, 0));
    const __m256i close_gap = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0);
    size_t done = 0;
    for (; done < blocks; done++, text += 32, out += 24) {
        __m256i c = _mm256_loadu_si256((const __m256i *)text);
        __m256i by = shift(c, 'A', 'Z', 0) | shift(c, 'a', 'z', 26) | shift(c, '0', '9', 52) |
                     shift(c, '+', '+', 62) | shift(c, '/', '/', 63);
        if (_mm256_movemask_epi8(_mm256_cmpeq_epi8(by, _mm256_setzero_si256())))
            break;
        __m256i twelves = _mm256_maddubs_epi16(_mm256_add_epi8(c, by), _mm256_set1_epi16(0x0140));
        __m256i triples = _mm256_madd_epi16(twelves, _mm256_set1_epi32(0x00011000));
        __m256i bytes =
            _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(triples, big_endian), close_gap);
        _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(bytes));
        _mm_storel_epi64((__m128i *)(out + 16), _mm256_extracti128_si256(bytes, 1));
    }
    return done;
}
#endif

static int digit_value(char c) {
    if (c >= 'A' && c <= 'Z')
        return c - 'A';
    if (c >= 'a' && c <= 'z')
        return c - 'a' + 26;
    if (c >= '0' && c <= '9')
        return c - '0' + 52;
    if (c == '+' || c == '-')
        return 62;
    return c == '/' || c == '_' ? 63 : -1;
}

bool base64_decode(const char *text, size_t len, void *out, size_t *size) {
    uint8_t *to = out;
    uint32_t bits = 0;
    int held = 0;
    bool padded = false;
    for (size_t at = 0; at < len; at++) {
#ifdef __x86_64__
        if (held == 0 && !padded && len - at > 32 && __builtin_cpu_supports("avx2")) {
            size_t blocks = decode_blocks(text + at, (len - at - 1) / 32, to);
            at += blocks * 32;
            to += blocks * 24;
        }
#endif
        char c = text[at];
        int value = digit_value(c);
        if (value >= 0 && !padded) {
            bits = bits << 6 | (uint32_t)value;
            held += 6;
        } else if (c == '=') {
            padded = true;
        } else if (c != ' ' && (c < '\t' || c > '\r')) {
            *size = at;
            return false;
        }
        if (held >= 8) {
            held -= 8;
            *to++ = (uint8_t)(bits >> held);
        }
    }
    *size = held == 6 ? len : (size_t)(to - (uint8_t *)out);
    return held != 6;
}
