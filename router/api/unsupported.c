/* Fields that would change the answer, and that a route does not honour. */
#include <stdio.h>
#include <string.h>

#include "lib/base/macros.h"
#include "router/api/request.h"

/* What a field changes, which not every request has. */
enum effect { ON_ANSWER, ON_PROMPT, ON_REASONING };

static const struct unsupported {
    const char *key;
    /* The value that changes nothing, as JSON; empty ones always are. In an object, a number is a
     * switch: while it has that value, the other members do not count. */
    const char *harmless;
    enum field_kind kind; /* the least route that honours it */
    enum effect effect;
} unsupported[] = {
    {"n", "1", FIELDS_OPENAI, ON_ANSWER},
    {"response_format", "{\"type\": \"text\"}", FIELDS_OPENAI, ON_ANSWER},
    {"structured_outputs", NULL, FIELDS_OPENAI, ON_ANSWER},
    {"guided_json", NULL, FIELDS_OPENAI, ON_ANSWER},
    {"guided_regex", NULL, FIELDS_OPENAI, ON_ANSWER},
    {"guided_choice", NULL, FIELDS_OPENAI, ON_ANSWER},
    {"tools", NULL, FIELDS_CHAT, ON_PROMPT},
    {"tool_choice", "\"none\"", FIELDS_CHAT, ON_ANSWER},
    {"include_reasoning", "true", FIELDS_CHAT, ON_REASONING},
    /* OpenAI's */
    {"audio", NULL, FIELDS_UNBUILT, ON_ANSWER},
    {"best_of", "1", FIELDS_UNBUILT, ON_ANSWER},
    {"echo", "false", FIELDS_UNBUILT, ON_ANSWER},
    {"function_call", "\"none\"", FIELDS_UNBUILT, ON_ANSWER},
    {"functions", NULL, FIELDS_UNBUILT, ON_PROMPT},
    {"modalities", "[\"text\"]", FIELDS_UNBUILT, ON_ANSWER},
    {"moderation", NULL, FIELDS_UNBUILT, ON_ANSWER},
    {"suffix", "\"\"", FIELDS_UNBUILT, ON_PROMPT},
    {"web_search_options", NULL, FIELDS_UNBUILT, ON_PROMPT},
    /* vLLM's */
    {"allowed_token_ids", NULL, FIELDS_UNBUILT, ON_ANSWER},
    {"bad_words", NULL, FIELDS_UNBUILT, ON_ANSWER},
    {"chat_template", NULL, FIELDS_UNBUILT, ON_PROMPT},
    {"documents", NULL, FIELDS_UNBUILT, ON_PROMPT},
    {"guided_grammar", NULL, FIELDS_UNBUILT, ON_ANSWER},
    {"logits_processors", NULL, FIELDS_UNBUILT, ON_ANSWER},
    {"logprob_token_ids", NULL, FIELDS_UNBUILT, ON_ANSWER},
    {"prompt_embeds", NULL, FIELDS_UNBUILT, ON_PROMPT},
    {"prompt_logprobs", NULL, FIELDS_UNBUILT, ON_ANSWER},
    {"repetition_detection", "{\"max_pattern_size\": 0}", FIELDS_UNBUILT, ON_ANSWER},
    {"return_tokens_as_token_ids", "false", FIELDS_UNBUILT, ON_ANSWER},
    {"structural_tag", NULL, FIELDS_UNBUILT, ON_ANSWER},
    {"truncate_prompt_tokens", NULL, FIELDS_UNBUILT, ON_PROMPT},
    {"use_beam_search", "false", FIELDS_UNBUILT, ON_ANSWER},
    /* Other servers' */
    {"dry_multiplier", "0", FIELDS_UNBUILT, ON_ANSWER},
    {"ebnf", "\"\"", FIELDS_UNBUILT, ON_ANSWER},
    {"grammar", "\"\"", FIELDS_UNBUILT, ON_ANSWER},
    {"json_schema", NULL, FIELDS_UNBUILT, ON_ANSWER},
    {"mirostat", "0", FIELDS_UNBUILT, ON_ANSWER},
    {"no_repeat_ngram_size", "0", FIELDS_UNBUILT, ON_ANSWER},
    {"num_beams", "1", FIELDS_UNBUILT, ON_ANSWER},
    {"regex", "\"\"", FIELDS_UNBUILT, ON_ANSWER},
    {"top_a", "0", FIELDS_UNBUILT, ON_ANSWER},
    {"typical_p", "1", FIELDS_UNBUILT, ON_ANSWER},
    {"xtc_probability", "0", FIELDS_UNBUILT, ON_ANSWER},
};

static bool is_empty_list(const json_t *value) {
    return json_is_array(value) && json_array_size(value) == 0;
}

/* A switch that is left out is 0. */
static bool is_switched_off(const json_t *value, json_t *harmless) {
    const char *key;
    const json_t *off;
    json_object_foreach(harmless, key, off) {
        if (json_is_object(value) && json_is_number(off) &&
            json_number_value(json_object_get(value, key)) == json_number_value(off))
            return true;
    }
    return false;
}

static bool is_harmless(const json_t *value, const struct unsupported *field) {
    json_t *harmless = field->harmless ? json_loads(field->harmless, JSON_DECODE_ANY, NULL) : NULL;
    bool same = json_is_number(value) && json_is_number(harmless)
                    ? json_number_value(value) == json_number_value(harmless)
                    : json_equal(value, harmless);
    /* With no tool to call, "auto" is "none". */
    same |= request_is_word(harmless, "none") && request_is_word(value, "auto");
    same |= json_is_false(value) && !json_is_true(harmless);
    same |= is_switched_off(value, harmless);
    json_decref(harmless);
    return same || is_empty_list(value) || request_is_word(value, "");
}

bool request_may_be_unsupported(const char *key) {
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        found |= strcmp(unsupported[i].key, key) == 0;
    return found;
}

/* Removes what means nothing, so that no later reader takes it for a demand. */
static void check(const struct fields *f, const struct unsupported *field,
                  enum field_kind honoured) {
    const json_t *value = fields_get(f, field->key);
    if (!value || (field->kind <= honoured && !is_empty_list(value)))
        return;
    if (is_harmless(value, field))
        json_object_del((json_t *)f->object, field->key);
    else
        fields_fail(f, field->key, "is not supported%s%s%s",
                    field->kind == FIELDS_UNBUILT ? "" : " on this route",
                    field->harmless ? ", except as " : "", field->harmless ? field->harmless : "");
}

void request_refuse_unsupported(const struct request *r, const struct fields *f,
                                enum field_kind honoured) {
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (unsupported[i].effect != ON_REASONING || request_format(r)->reasoning_switch)
            check(f, &unsupported[i], honoured);
}

void request_refuse_unsupported_input(const struct fields *f, enum field_kind honoured) {
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (unsupported[i].effect == ON_PROMPT || is_empty_list(fields_get(f, unsupported[i].key)))
            check(f, &unsupported[i], honoured);
}

void request_note_reasoning_budget(struct request *r, const struct fields *f, const char *key) {
    const json_t *given = fields_get(f, key);
    double budget = json_number_value(given);
    if (given && !json_is_number(given))
        fields_fail(f, key, "is not supported, except as -1");
    if (!given || budget < 0 || (*r->reasoning_budget_field && r->reasoning_budget <= budget))
        return;
    r->reasoning_budget = budget;
    snprintf(r->reasoning_budget_field, sizeof r->reasoning_budget_field, "%.30s%s", f->path, key);
}

enum status request_refuse_reasoning_budget(const struct request *r, struct error *err) {
    if (!*r->reasoning_budget_field || r->reasoning_budget >= r->settings.max_tokens ||
        !chat_format_may_reason(r->service->builder, r->prompt.tokens, r->prompt.n_tokens))
        return ST_OK;
    return error_set(err, ST_INVALID,
                     "%s is not supported: reasoning has no limit but that of the whole answer",
                     r->reasoning_budget_field);
}
