/* Fields that would change the answer, and that a route does not honour. */
#include <string.h>

#include "lib/base/macros.h"
#include "router/api/request.h"

static const struct unsupported {
    const char *key;
    const char *harmless; /* the value that changes nothing, as JSON; null and [] always are */
    enum field_kind kind; /* the least route that honours it */
} unsupported[] = {
    {"n", "1", FIELDS_OPENAI},
    {"response_format", "{\"type\": \"text\"}", FIELDS_OPENAI},
    {"structured_outputs", NULL, FIELDS_OPENAI},
    {"guided_json", NULL, FIELDS_OPENAI},
    {"guided_regex", NULL, FIELDS_OPENAI},
    {"guided_choice", NULL, FIELDS_OPENAI},
    {"tools", NULL, FIELDS_CHAT},
    {"tool_choice", "\"none\"", FIELDS_CHAT},
    {"include_reasoning", "true", FIELDS_CHAT},
    /* OpenAI's */
    {"audio", NULL, FIELDS_UNBUILT},
    {"best_of", "1", FIELDS_UNBUILT},
    {"echo", "false", FIELDS_UNBUILT},
    {"function_call", "\"none\"", FIELDS_UNBUILT},
    {"functions", NULL, FIELDS_UNBUILT},
    {"modalities", "[\"text\"]", FIELDS_UNBUILT},
    {"moderation", NULL, FIELDS_UNBUILT},
    {"suffix", "\"\"", FIELDS_UNBUILT},
    {"web_search_options", NULL, FIELDS_UNBUILT},
    /* vLLM's */
    {"allowed_token_ids", NULL, FIELDS_UNBUILT},
    {"bad_words", NULL, FIELDS_UNBUILT},
    {"chat_template", NULL, FIELDS_UNBUILT},
    {"documents", NULL, FIELDS_UNBUILT},
    {"guided_grammar", NULL, FIELDS_UNBUILT},
    {"logits_processors", NULL, FIELDS_UNBUILT},
    {"logprob_token_ids", NULL, FIELDS_UNBUILT},
    {"prompt_embeds", NULL, FIELDS_UNBUILT},
    {"prompt_logprobs", NULL, FIELDS_UNBUILT},
    {"repetition_detection", NULL, FIELDS_UNBUILT},
    {"return_tokens_as_token_ids", "false", FIELDS_UNBUILT},
    {"structural_tag", NULL, FIELDS_UNBUILT},
    {"thinking_token_budget", NULL, FIELDS_UNBUILT},
    {"truncate_prompt_tokens", NULL, FIELDS_UNBUILT},
    {"use_beam_search", "false", FIELDS_UNBUILT},
    /* Other servers' */
    {"dry_multiplier", "0", FIELDS_UNBUILT},
    {"ebnf", "\"\"", FIELDS_UNBUILT},
    {"grammar", "\"\"", FIELDS_UNBUILT},
    {"json_schema", NULL, FIELDS_UNBUILT},
    {"mirostat", "0", FIELDS_UNBUILT},
    {"no_repeat_ngram_size", "0", FIELDS_UNBUILT},
    {"num_beams", "1", FIELDS_UNBUILT},
    {"regex", "\"\"", FIELDS_UNBUILT},
    {"repeat_penalty", "1", FIELDS_UNBUILT},
    {"stop_sequences", NULL, FIELDS_UNBUILT},
    {"thinking_budget", NULL, FIELDS_UNBUILT},
    {"top_a", "0", FIELDS_UNBUILT},
    {"typical_p", "1", FIELDS_UNBUILT},
    {"xtc_probability", "0", FIELDS_UNBUILT},
};

static bool is_harmless(const json_t *value, const char *text) {
    json_t *harmless = text ? json_loads(text, JSON_DECODE_ANY, NULL) : NULL;
    bool same = json_is_number(value) && json_is_number(harmless)
                    ? json_number_value(value) == json_number_value(harmless)
                    : json_equal(value, harmless);
    /* With no tool to call, "auto" is "none". */
    same |= request_is_word(harmless, "none") && request_is_word(value, "auto");
    json_decref(harmless);
    return same || (json_is_array(value) && json_array_size(value) == 0);
}

bool request_may_be_unsupported(const char *key) {
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        found |= strcmp(unsupported[i].key, key) == 0;
    return found;
}

void request_refuse_unsupported(const struct fields *f, enum field_kind honoured) {
    for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
        const struct unsupported *field = &unsupported[i];
        const json_t *value = field->kind > honoured ? fields_get(f, field->key) : NULL;
        if (value && !is_harmless(value, field->harmless))
            fields_fail(f, field->key, "is not supported%s%s%s",
                        field->kind == FIELDS_UNBUILT ? "" : " on this route",
                        field->harmless ? ", except as " : "",
                        field->harmless ? field->harmless : "");
    }
}
