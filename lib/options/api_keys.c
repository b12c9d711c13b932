#include "lib/options/api_keys.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/mem.h"

#define SCHEME "Bearer "

static void add(struct api_keys *keys, const char *key, size_t len) {
    if (!keys->first)
        keys->first = xmemdup(key, len);
    keys->digests = xrealloc(keys->digests, keys->count + 1, sizeof *keys->digests);
    SHA256((const unsigned char *)key, len, keys->digests[keys->count++]);
}

static void add_lines(struct api_keys *keys, char *text) {
    for (char *line; (line = strsep(&text, "\r\n"));) {
        line += strspn(line, " \t");
        size_t len = strlen(line);
        while (len && strchr(" \t", line[len - 1]))
            len--;
        if (len && *line != '#')
            add(keys, line, len);
    }
}

static enum status add_file(struct api_keys *keys, const char *path, struct error *err) {
    struct buf file = {0};
    size_t before = keys->count;
    enum status status = file_read(path, &file, err);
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
    if (options->api_key && !*options->api_key)
        return error_set(err, ST_INVALID, "--api-key is empty");
    if (options->api_key)
        add(keys, options->api_key, strlen(options->api_key));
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
