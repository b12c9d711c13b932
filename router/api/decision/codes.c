#include "router/api/decision/codes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/text/tokenizer.h"

enum { CANDIDATES = DECISION_LETTERS * (1 + DECISION_LETTERS) };

static const char lead[] = "<|im_start|>user\nChoose an option.<|im_end|>\n"
                           "<|im_start|>assistant\n<think>\n\n</think>\n\n";

/* Empty if the text cannot be encoded. */
static struct token_list encode(const struct tokenizer *tok, const char *first, const char *then) {
    char text[sizeof lead + 2];
    size_t len = (size_t)snprintf(text, sizeof text, "%s%s", first, then);
    struct token_list list = {0};
    if (tokenizer_encode(tok, text, len, (struct encode_options){0}, &list, &(struct error){0}))
        list.len = 0;
    return list;
}

/* Its one token, if that is also just what it adds to the lead; otherwise -1. */
static int32_t token_of(const struct tokenizer *tok, const struct token_list *before,
                        const char *code) {
    struct token_list alone = encode(tok, "", code), after = encode(tok, lead, code);
    bool adds_one = alone.len == 1 && before->len > 0 && after.len == before->len + 1 &&
                    after.ids[before->len] == alone.ids[0] &&
                    memcmp(after.ids, before->ids, before->len * sizeof *after.ids) == 0;
    int32_t id = adds_one ? alone.ids[0] : -1;
    free(alone.ids);
    free(after.ids);
    return id;
}

static size_t derive(const struct tokenizer *tok, char codes[][3], int32_t *ids) {
    struct token_list before = encode(tok, lead, "");
    size_t count = 0;
    for (int i = 0; i < CANDIDATES && count < DECISION_MOST_OPTIONS; i++) {
        char spelling[3] = {(char)('A' + i / DECISION_LETTERS - 1),
                            (char)('A' + i % DECISION_LETTERS)};
        snprintf(codes[count], sizeof codes[count], "%s", spelling + (i < DECISION_LETTERS));
        ids[count] = token_of(tok, &before, codes[count]);
        size_t first = 0;
        while (ids[first] != ids[count])
            first++;
        count += ids[count] >= 0 && first == count;
    }
    free(before.ids);
    return count;
}

enum status codes_derive(const struct tokenizer *tok, const struct fields *config,
                         char codes[DECISION_MOST_OPTIONS][3]) {
    int32_t ids[DECISION_MOST_OPTIONS];
    size_t count = derive(tok, codes, ids);
    if (count < DECISION_MOST_OPTIONS)
        return error_set(config->err, ST_INVALID, "tokenizer.json gives %zu answer codes, not %d",
                         count, DECISION_MOST_OPTIONS);
    const json_t *own_codes = fields_array(config, "codes");
    const json_t *own_ids = fields_array(config, "token_ids");
    if (json_array_size(own_codes) != count || json_array_size(own_ids) != count)
        fields_fail(config, "codes", "and token_ids must each list %zu", count);
    for (size_t k = 0; k < count; k++)
        if (!request_is_word(json_array_get(own_codes, k), codes[k]) ||
            json_integer_value(json_array_get(own_ids, k)) != ids[k])
            fields_fail(config, "codes",
                        "and token_ids differ from the tokenizer's, whose code %zu is %s, token %d",
                        k, codes[k], ids[k]);
    return config->err->code;
}
