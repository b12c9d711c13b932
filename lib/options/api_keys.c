#include "lib/options/api_keys.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/mem.h"

#define SCHEME "Bearer "
#define BLANKS " \t\r\n"

/* No header can carry white space around a key, such as the newline that ends a Secret. */
static void add(struct api_keys *keys, const char *key) {
    key += strspn(key, BLANKS);
    size_t len = strlen(key);
    while (len && strchr(BLANKS, key[len - 1]))
        len--;
    if (!len)
        return;
    if (!keys->first)
        keys->first = xmemdup(key, len);
    keys->digests = xrealloc(keys->digests, keys->count + 1, sizeof *keys->digests);
    SHA256((const unsigned char *)key, len, keys->digests[keys->count++]);
}

static void add_lines(struct api_keys *keys, char *text) {
    for (char *line; (line = strsep(&text, "\r\n"));)
        if (line[strspn(line, BLANKS)] != '#')
            add(keys, line);
}

static enum status add_file(struct api_keys *keys, const char *path, struct error *err) {
    struct buf file = {0};
    size_t before = keys->count;
    enum status status = file_read(path, &file, err);
    /* Or its first letter alone would be a key. */
    if (status == ST_OK && file.len && memchr(file.data, '\0', file.len))
        status =
            error_set(err, ST_INVALID, "%s has zero bytes, as UTF-16 does: save it as UTF-8", path);
    if (status == ST_OK && file.len)
        add_lines(keys, file.data + (strncmp(file.data, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0));
    buf_free(&file);
    if (status == ST_OK && keys->count == before)
        status = error_set(err, ST_INVALID, "%s holds no key", path);
    return status == ST_OK ? ST_OK : error_prefix(err, "--api-key-file");
}

enum status api_keys_load(struct api_keys *keys, const struct router_options *options,
                          struct error *err) {
    *keys = (struct api_keys){0};
    if (options->api_key)
        add(keys, options->api_key);
    if (options->api_key && !keys->count)
        return error_set(err, ST_INVALID, "--api-key is empty");
    if (keys->count && strpbrk(keys->first, "\r\n"))
        return error_set(err, ST_INVALID, "--api-key has several lines: use --api-key-file");
    return options->api_key_file ? add_file(keys, options->api_key_file, err) : ST_OK;
}

void api_keys_free(struct api_keys *keys) {
    free(keys->first);
    free(keys->digests);
    *keys = (struct api_keys){0};
}

bool api_keys_admit(const struct api_keys *keys, const char *authorization) {
    if (!keys->count)
        return true;
    if (strncasecmp(authorization, SCHEME, strlen(SCHEME)) != 0)
        return false;
    const char *given = authorization + strlen(SCHEME);
    given += strspn(given, " ");
    unsigned char digest[API_KEY_DIGEST_BYTES];
    SHA256((const unsigned char *)given, strlen(given), digest);
    bool known = false;
    for (size_t i = 0; i < keys->count; i++)
        known |= CRYPTO_memcmp(keys->digests[i], digest, sizeof digest) == 0;
    return known;
}
