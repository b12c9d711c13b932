/* How tokens are sampled, and when they stop. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/api/request.h"

/* The protocol's. */
enum { MAX_BIASES = 300, MAX_STOP_TOKENS = 64, GREATEST_BIAS = 100 };

/* Below this, dividing logits by the temperature could overflow. */
#define LEAST_TEMPERATURE 1e-5

static void read_logit_bias(struct request *r, const struct fields *f) {
    struct fields biases = fields_child(f, "logit_bias");
    size_t count = json_object_size(biases.object);
    if (count > MAX_BIASES)
        fields_fail(f, "logit_bias", "may hold at most %d tokens", MAX_BIASES);
    if (count == 0 || count > MAX_BIASES)
        return;
    Pb__Sampling *s = &r->sampling;
    uint32_t vocab_size = r->service->model->vocab_size;
    s->bias_tokens = xcalloc(count, sizeof *s->bias_tokens);
    s->bias_values = xcalloc(count, sizeof *s->bias_values);
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)biases.object, key, value) {
        char *end;
        unsigned long token = strtoul(key, &end, 10);
        /* One spelling for each id keeps them distinct. */
        bool canonical = (key[0] >= '1' && key[0] <= '9') || strcmp(key, "0") == 0;
        if (!canonical || *end || token >= vocab_size)
            fields_fail(f, "logit_bias", "has the key '%.20s', which is no token id from 0 to %u",
                        key, vocab_size - 1);
        s->bias_tokens[s->n_bias_tokens++] = (uint32_t)token;
        s->bias_values[s->n_bias_values++] =
            (float)fields_number(&biases, key, -GREATEST_BIAS, GREATEST_BIAS, 0);
    }
}

enum status request_ban_token(struct request *r, uint32_t token, struct error *err) {
    Pb__Sampling *s = &r->sampling;
    size_t at = 0;
    while (at < s->n_bias_tokens && s->bias_tokens[at] != token)
        at++;
    if (at == MAX_BIASES)
        return error_set(err, ST_INVALID,
                         "logit_bias may hold at most %d tokens beside tool_choice",
                         MAX_BIASES - 1);
    s->n_bias_tokens = s->n_bias_values = MAX(s->n_bias_tokens, at + 1);
    s->bias_tokens = xrealloc(s->bias_tokens, s->n_bias_tokens, sizeof *s->bias_tokens);
    s->bias_values = xrealloc(s->bias_values, s->n_bias_values, sizeof *s->bias_values);
    s->bias_tokens[at] = token;
    s->bias_values[at] = -GREATEST_BIAS;
    return ST_OK;
}

/* Clients that talk to many servers send a setting under each one's name. */
static const char *name_given(const struct fields *f, const char *usual, const char *other) {
    return fields_get(f, usual) ? usual : other;
}

static void read_sampling(struct request *r, const struct fields *f) {
    const struct sampling_defaults *defaults = &r->service->model->sampling;
    Pb__Sampling *s = &r->sampling;
    double temperature = fields_number(f, "temperature", 0, 100, defaults->temperature);
    int64_t top_k = fields_int(f, "top_k", -1, INT32_MAX, defaults->top_k);
    s->temperature = temperature < LEAST_TEMPERATURE ? 0 : (float)temperature;
    s->top_k = (uint32_t)MAX(top_k, 0);
    s->top_p = (float)fields_number(f, "top_p", 0, 1, defaults->top_p);
    if (s->top_p == 0) { /* which leaves only the likeliest token */
        s->top_p = 1;
        s->temperature = 0;
    }
    s->min_p = (float)fields_number(f, "min_p", 0, 1, defaults->min_p);
    const char *repetition = name_given(f, "repetition_penalty", "repeat_penalty");
    s->repetition_penalty =
        (float)fields_number(f, repetition, 0.01, 100, defaults->repetition_penalty);
    s->presence_penalty = (float)fields_number(f, "presence_penalty", -2, 2, 0);
    s->frequency_penalty = (float)fields_number(f, "frequency_penalty", -2, 2, 0);
    int64_t seed = fields_int(f, "seed", INT64_MIN, INT64_MAX, -1);
    if (seed != -1)
        s->seed = (uint64_t)seed;
    read_logit_bias(r, f);
}

static void read_stop_strings(struct request *r, const struct fields *f, const char *key) {
    const json_t *stop = fields_get(f, key);
    size_t count = json_is_array(stop) ? json_array_size(stop) : stop != NULL;
    if (count > STOPS_MAX_COUNT)
        fields_fail(f, key, "may hold at most %d strings", STOPS_MAX_COUNT);
    for (size_t i = 0; i < count && f->err->code == ST_OK; i++) {
        const json_t *text = json_is_array(stop) ? json_array_get(stop, i) : stop;
        size_t len = json_string_length(text);
        if (!json_is_string(text) || len > STOPS_MAX_BYTES)
            fields_fail(f, key, "must be a string or a list of strings, of at most %d bytes each",
                        STOPS_MAX_BYTES);
        else if (len > 0)
            stops_add(&r->answer.stops, json_string_value(text), len);
    }
}

static void read_stop_tokens(struct request *r, const struct fields *f) {
    const struct prompt_model *model = r->service->model;
    const json_t *given = fields_array(f, "stop_token_ids");
    size_t count = json_array_size(given);
    if (count > MAX_STOP_TOKENS - PROMPT_MAX_STOP_TOKENS)
        fields_fail(f, "stop_token_ids", "may hold at most %d ids",
                    MAX_STOP_TOKENS - PROMPT_MAX_STOP_TOKENS);
    uint32_t n_own = fields_bool(f, "ignore_eos", false) ? 0 : model->n_stop_tokens;
    uint32_t *ids = request_read_ids(r, f, "stop_token_ids", given);
    ids = xrealloc(ids, count + n_own, sizeof *ids);
    for (uint32_t i = 0; i < n_own; i++)
        ids[count++] = model->stop_tokens[i];
    r->settings.stop_tokens = ids;
    r->settings.n_stop_tokens = count;
}

void request_read_max_tokens(struct request *r, const struct fields *f, const char *key) {
    if (!fields_get(f, key))
        return;
    r->settings.max_tokens = (uint32_t)fields_int(f, key, 1, INT32_MAX, 1);
    r->max_tokens_field = key;
}

void request_read_settings(struct request *r, const struct fields *f) {
    read_sampling(r, f);
    read_stop_strings(r, f, "stop");
    if (r->answer.stops.count == 0)
        read_stop_strings(r, f, "stop_sequences");
    read_stop_tokens(r, f);
    request_note_reasoning_budget(r, f, "thinking_token_budget");
    request_note_reasoning_budget(r, f, "thinking_budget");
    request_read_cache_fields(r, f);
    r->settings.min_tokens = (uint32_t)fields_int(f, "min_tokens", 0, INT32_MAX, 0);
    r->settings.priority = (int32_t)fields_int(f, "priority", INT32_MIN, INT32_MAX, 0);
    r->answer.include_stop = fields_bool(f, "include_stop_str_in_output", false);
    r->answer.detokenizer.skip_special_tokens = fields_bool(f, "skip_special_tokens", true);
}
