/* The names by which the caches know a request: its salt, its spans, its tiles and its
 * conversation. Every router gives the same request the same names. */
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/api/request.h"

enum { RAW_OPENING_TOKENS = 256 };

static EVP_MD_CTX *begin_salted(const struct request *r, const char *purpose) {
    EVP_MD_CTX *hash = digest_begin();
    digest_add(hash, purpose, strlen(purpose));
    digest_add(hash, r->salt.bytes, sizeof r->salt.bytes);
    return hash;
}

static uint64_t end_conversation(EVP_MD_CTX *hash) {
    uint64_t bits;
    struct digest digest = digest_end(hash);
    memcpy(&bits, digest.bytes, sizeof bits);
    return MAX(bits, 1);
}

void request_read_cache_fields(struct request *r, const struct fields *f) {
    const char *salt = fields_string(f, "cache_salt", NULL);
    size_t len = json_string_length(fields_get(f, "cache_salt"));
    if (salt && len == 0) /* most likely a tenant's name that went missing */
        fields_fail(f, "cache_salt", "must not be empty");
    if (salt) {
        EVP_MD_CTX *hash = digest_begin();
        digest_add(hash, salt, len);
        r->salt = digest_end(hash);
        r->settings.cache_salt = (ProtobufCBinaryData){sizeof r->salt.bytes, r->salt.bytes};
    }
    const char *key = fields_string(f, "prompt_cache_key", "");
    if (*key) {
        EVP_MD_CTX *hash = begin_salted(r, "key");
        digest_add(hash, key, json_string_length(fields_get(f, "prompt_cache_key")));
        r->settings.conversation = end_conversation(hash);
    }
}

static void name_picture(struct request *r, uint32_t index) {
    const struct prompt_picture *picture = &r->prompt.pictures[index];
    _Static_assert(sizeof picture->tiling == 10 * sizeof(uint32_t), "padding would be hashed");
    EVP_MD_CTX *hash = begin_salted(r, "picture");
    digest_add(hash, r->images[index].data, r->images[index].len);
    digest_add(hash, &picture->tiling, sizeof picture->tiling);
    if (r->images[index].as_stored)
        digest_add(hash, "as stored", 9);
    struct digest whole = digest_end(hash);
    for (uint32_t i = 0; i < picture->n_spans; i++) {
        hash = digest_begin();
        digest_add(hash, &whole, sizeof whole);
        digest_add(hash, &i, sizeof i);
        r->contents[picture->first_span + i] = digest_end(hash);
    }
}

static void name_given_rows(struct request *r, uint32_t span) {
    const struct given_rows *given = &r->given;
    uint32_t shape[] = {given->type, r->prompt.spans[span].rows};
    EVP_MD_CTX *hash = begin_salted(r, "rows");
    digest_add(hash, shape, sizeof shape);
    digest_add(hash, given->data + given->first_rows[span] * given->row_bytes,
               shape[1] * given->row_bytes);
    r->contents[span] = digest_end(hash);
}

static void mark_turns(struct request *r) {
    Pb__Submit *s = &r->settings;
    size_t capacity = 0;
    for (uint32_t i = 0; i < r->prompt.n_tokens; i++) {
        if (!request_is_models_own_stop(r, r->prompt.tokens[i]))
            continue;
        s->marks = xgrow(s->marks, &capacity, s->n_marks + 1, sizeof *s->marks);
        s->marks[s->n_marks++] = i + 1;
    }
}

static bool has_role(const struct prompt_chat *chat, size_t i, const char *role) {
    return request_is_word(json_object_get(json_array_get(chat->messages, i), "role"), role);
}

/* How many tokens every later turn will begin with, and other conversations will not. Turns are
 * counted from the end, since a template may add a system turn of its own. */
static uint32_t opening_length(const struct request *r) {
    const struct prompt_chat *chat = &r->input.chat;
    size_t n_messages = json_array_size(chat->messages), first = 0;
    while (first < n_messages && !has_role(chat, first, "user"))
        first++;
    size_t n_turns = 0;
    for (size_t i = first; i < n_messages; i++) /* a run of tools' results is one turn */
        n_turns += !has_role(chat, i, "tool") || !has_role(chat, i - 1, "tool");
    size_t n_ended = n_turns ? n_turns - chat->continue_final_message : 0;
    if (n_ended == 0 || n_ended > r->settings.n_marks)
        return MIN(r->prompt.n_tokens, RAW_OPENING_TOKENS);
    return r->settings.marks[r->settings.n_marks - n_ended];
}

static void name_conversation(struct request *r) {
    const struct prompt *prompt = &r->prompt;
    uint32_t length = opening_length(r), n_spans = 0;
    while (n_spans < prompt->n_spans && prompt->spans[n_spans].start < length)
        n_spans++;
    EVP_MD_CTX *hash = begin_salted(r, "opening");
    digest_add(hash, prompt->tokens, length * sizeof *prompt->tokens);
    digest_add(hash, r->contents, n_spans * sizeof *r->contents);
    r->settings.conversation = end_conversation(hash);
}

void request_name_content(struct request *r) {
    r->contents = xcalloc(r->prompt.n_spans, sizeof *r->contents);
    for (uint32_t i = 0; i < r->prompt.n_pictures; i++)
        name_picture(r, i);
    for (uint32_t i = 0; r->given.data && i < r->prompt.n_spans; i++)
        name_given_rows(r, i);
    mark_turns(r);
    if (!r->settings.conversation)
        name_conversation(r);
}

/* The pixels are what preprocessing made, and a router's encoders all do the same with them. */
struct digest request_name_tile(const struct request *r, struct image_size size,
                                const struct digest *bands) {
    EVP_MD_CTX *hash = begin_salted(r, "tile");
    digest_add(hash, r->service->fingerprint, strlen(r->service->fingerprint));
    digest_add(hash, &size, sizeof size);
    digest_add(hash, bands, tiling_count_bands(size) * sizeof *bands);
    return digest_end(hash);
}
