/* What the model reads: raw prompts. */
#include <string.h>

#include "lib/base/mem.h"
#include "router/api/request.h"

bool request_is_word(const json_t *value, const char *word) {
    return json_is_string(value) && json_string_length(value) == strlen(word) &&
           strcmp(json_string_value(value), word) == 0;
}

uint32_t *request_read_ids(const struct request *r, const struct fields *f, const char *key,
                           const json_t *list) {
    uint32_t vocab_size = r->service->model->vocab_size;
    uint32_t *ids = xcalloc(json_array_size(list), sizeof *ids);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *id = json_array_get(list, i);
        json_int_t value = json_is_integer(id) ? json_integer_value(id) : -1;
        if (value < 0 || value >= vocab_size)
            fields_fail(f, key, "must hold token ids from 0 to %u, and item %zu is not one",
                        vocab_size - 1, i);
        ids[i] = (uint32_t)value;
    }
    return ids;
}

void request_read_prompt(struct request *r, const struct fields *f) {
    fields_require(f, "prompt");
    const json_t *prompt = fields_get(f, "prompt"), *first = json_array_get(prompt, 0);
    if (json_is_string(first) || json_is_array(first)) {
        if (json_array_size(prompt) > 1)
            fields_fail(f, "prompt", "holds several prompts: send one a request");
        prompt = first;
    }
    if (json_is_string(prompt)) {
        r->input.kind = PROMPT_TEXT;
        r->input.text = json_string_value(prompt);
        r->input.text_len = json_string_length(prompt);
    } else if (json_is_array(prompt)) {
        r->input.kind = PROMPT_TOKENS;
        r->input.tokens = request_read_ids(r, f, "prompt", prompt);
        r->input.n_tokens = json_array_size(prompt);
    } else {
        fields_fail(f, "prompt", "must be a string or a list of token ids");
    }
    r->input.add_special_tokens = fields_bool(f, "add_special_tokens", true);
    r->input.mm_processor_kwargs = fields_child(f, "mm_processor_kwargs").object;
    request_read_images(r, f);
}
