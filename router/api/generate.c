/* POST /generate: M*'s native contract, which takes a form and streams lines of JSON. A form is
 * first turned into the JSON object that says the same. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/base64.h"
#include "lib/base/macros.h"
#include "lib/base/rng.h"
#include "router/api/dialect.h"
#include "router/api/form.h"
#include "router/output/json_out.h"

enum { DEFAULT_MAX_TOKENS = 2048, LONGEST_HARMLESS_VALUE = 64 };

static const char *const texts[] = {"text",      "input_modalities", "output_modalities",
                                    "streaming", "model_kwargs",     "request_id",
                                    NULL};

static bool is_one_of(const char *word, const char *const *words) {
    while (*words && strcasecmp(*words, word) != 0)
        words++;
    return *words != NULL;
}

/* Unknown fields are ignored, but not those that were plainly meant to change the answer. */
static enum status check_name(const struct request *r, const char *name, bool in_form,
                              struct error *err) {
    static const char *const settings[] = {"messages",
                                           "temperature",
                                           "top_p",
                                           "top_k",
                                           "min_p",
                                           "seed",
                                           "stop",
                                           "stop_token_ids",
                                           "max_tokens",
                                           "max_output_tokens",
                                           "max_completion_tokens",
                                           "max_new_tokens",
                                           "min_tokens",
                                           "ignore_eos",
                                           "repetition_penalty",
                                           "presence_penalty",
                                           "frequency_penalty",
                                           "logit_bias",
                                           "priority",
                                           "cache_salt",
                                           "prompt_cache_key",
                                           "include_stop_str_in_output",
                                           "skip_special_tokens",
                                           "chat_template_kwargs",
                                           "reasoning_effort",
                                           "stop_sequences",
                                           "repeat_penalty",
                                           "mm_processor_kwargs",
                                           "add_generation_prompt",
                                           "continue_final_message",
                                           NULL};
    static const char *const of_reasoning[] = {"enable_thinking", "thinking_token_budget",
                                               "thinking_budget", NULL};
    static const char *const pictures[] = {"file", "files", "image", "images", NULL};
    const char *pictures_name = in_form ? "files" : "images";
    if (is_one_of(name, settings) ||
        (request_format(r)->reasoning_switch && is_one_of(name, of_reasoning)))
        return error_set(err, ST_INVALID, "%s belongs in model_kwargs", name);
    if (strcasecmp(name, "stream") == 0)
        return error_set(err, ST_INVALID, "%s is not read: the field is streaming", name);
    for (const char *const *text = texts; *text; text++)
        if (strcasecmp(name, *text) == 0 && strcmp(name, *text) != 0)
            return error_set(err, ST_INVALID, "%s is not read: the field is %s", name, *text);
    if (is_one_of(name, pictures) && strcmp(name, pictures_name) != 0)
        return error_set(err, ST_INVALID, "%s is not read: in %s, pictures go in %s", name,
                         in_form ? "a form" : "JSON", pictures_name);
    return ST_OK;
}

static enum status take_form_field(void *context, const char *name, const char *value, size_t len,
                                   struct error *err) {
    struct request *r = context;
    TRY(check_name(r, name, true, err));
    if (strcmp(name, "files") == 0)
        return request_add_image(r, value, len, err);
    if (strcmp(name, "embeds") == 0)
        return r->prompt.tokens ? error_set(err, ST_INVALID, "embeds is given twice")
                                : request_read_embeds(r, value, len, err);
    if (is_one_of(name, texts) && json_object_set_new(r->json, name, json_stringn(value, len)) != 0)
        return error_set(err, ST_INVALID, "%s is not valid UTF-8", name);
    if (request_may_be_unsupported(name)) {
        size_t part = MIN(len, LONGEST_HARMLESS_VALUE);
        json_t *parsed = json_loadb(value, part, JSON_DECODE_ANY, NULL);
        json_object_set_new(r->json, name, parsed ? parsed : json_stringn_nocheck(value, part));
    }
    return ST_OK;
}

static enum status decode_embeds(struct request *r, const json_t *text, struct error *err) {
    size_t len = json_string_length(text), size;
    void *file = malloc(base64_decoded_room(len));
    enum status status;
    if (!file)
        status = error_set(err, ST_NO_MEMORY, "no memory for embeds");
    else if (!json_is_string(text) || !base64_decode(json_string_value(text), len, file, &size))
        status = error_set(err, ST_INVALID, "embeds must be a safetensors file in base64");
    else
        status = request_read_embeds(r, file, size, err);
    free(file);
    return status;
}

static enum status read_fields(struct request *r, const struct http_request *http, struct fields *f,
                               struct error *err) {
    if (form_is_form(http->content_type, http->body, http->body_len)) {
        r->json = json_object();
        *f = (struct fields){.object = r->json, .err = err};
        return form_read(http->content_type, http->body, http->body_len, take_form_field, r, err);
    }
    TRY(request_read_json(r, http->body, http->body_len, f, err));
    const char *name;
    json_t *value;
    json_object_foreach(r->json, name, value) {
        if (!json_is_null(value))
            TRY(check_name(r, name, false, err));
    }
    return fields_get(f, "embeds") ? decode_embeds(r, fields_get(f, "embeds"), err) : ST_OK;
}

static bool read_streaming(const struct fields *f) {
    const char *word = json_string_value(fields_get(f, "streaming"));
    if (word && is_one_of(word, (const char *[]){"true", "1", "yes", "on", NULL}))
        return true;
    if (word && is_one_of(word, (const char *[]){"false", "0", "no", "off", NULL}))
        return false;
    return fields_bool(f, "streaming", true);
}

/* Leaves model_kwargs an object, whether it was one, a string that holds one, or absent. */
static enum status open_kwargs(struct request *r, const struct fields *f) {
    const json_t *given = fields_get(f, "model_kwargs");
    json_t *object;
    if (json_is_string(given))
        TRY(json_body_parse("model_kwargs", json_string_value(given), json_string_length(given),
                            request_json_limits(r), &object, f->err));
    else if (!given)
        object = json_object();
    else
        return ST_OK;
    json_object_set_new(r->json, "model_kwargs", object);
    return ST_OK;
}

/* Counts the names in a comma-separated list: text, and if `images` is not NULL, image too.
 * Returns how many images stand before the text, or -1 if it has no text. */
static int64_t read_modalities(const struct fields *f, const char *key, int64_t *images) {
    int64_t before_text = -1;
    const char *at = fields_string(f, key, "");
    while (*(at += strspn(at, ", "))) {
        size_t len = strcspn(at, ", ");
        if (len == 4 && strncmp(at, "text", len) == 0)
            before_text = images ? *images : 0;
        else if (images && len == 5 && strncmp(at, "image", len) == 0)
            ++*images;
        else
            fields_fail(f, key, "names '%.*s', which is not supported", (int)MIN(len, 40), at);
        at += len;
    }
    return before_text;
}

/* Pictures go before the text unless input_modalities says otherwise. It names each picture, or
 * all of them at once. */
static uint32_t pictures_before_text(const struct fields *f, uint32_t n_files) {
    int64_t named = 0, before = read_modalities(f, "input_modalities", &named);
    bool given = named > 0 || before >= 0;
    if (given && named != n_files && !(named == 1 && n_files > 1))
        fields_fail(f, "input_modalities", "names %u images, but %u were sent", (unsigned)named,
                    n_files);
    return before < 0 || before == named ? n_files : (uint32_t)MIN(before, n_files);
}

/* Puts a placeholder for each file into the last message. */
static void place_files(const json_t *messages, uint32_t n_files, uint32_t n_before) {
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    json_t *content = json_object_get(last, "content"), *parts = json_array();
    for (uint32_t i = 0; i <= n_files; i++) {
        if (i == n_before && json_is_array(content))
            json_array_extend(parts, content);
        else if (i == n_before && json_string_length(content) > 0)
            json_array_append_new(parts, json_pack("{sssO}", "type", "text", "text", content));
        if (i < n_files)
            json_array_append_new(parts, json_pack("{ss}", "type", "image"));
    }
    json_object_set_new(last, "content", parts);
}

static void read_conversation(struct request *r, const struct fields *f,
                              const struct fields *kwargs) {
    request_read_images(r, f);
    uint32_t n_files = r->n_images, n_before = pictures_before_text(f, n_files);
    bool has_text = fields_string(f, "text", NULL) != NULL;
    if (fields_get(kwargs, "messages")) {
        if (has_text)
            fields_fail(f, "text", "cannot stand beside model_kwargs.messages");
    } else if (has_text || n_files) {
        json_t *text = has_text ? json_incref(fields_get(f, "text")) : json_string("");
        json_object_set_new((json_t *)kwargs->object, "messages",
                            json_pack("[{ssso}]", "role", "user", "content", text));
    } else {
        fields_fail(f, "text",
                    "is required, unless there are pictures, embeds or model_kwargs.messages");
    }
    request_read_chat(r, kwargs);
    if (n_files && r->n_images > n_files)
        fields_fail(kwargs, "messages", "cannot hold pictures when others are sent beside them");
    if (n_files && f->err->code == ST_OK)
        place_files(r->input.chat.messages, n_files, n_before);
}

/* Embeds are the whole prompt. */
static void refuse_other_input(const struct request *r, const struct fields *f,
                               const struct fields *kwargs) {
    static const char *const steering[] = {"messages", "chat_template_kwargs", "reasoning_effort",
                                           "mm_processor_kwargs"};
    if (fields_get(f, "text") || r->n_images || json_array_size(fields_get(f, "images")) > 0)
        fields_fail(f, "embeds", "cannot stand beside text or pictures: it holds the whole prompt");
    for (size_t i = 0; i < COUNT_OF(steering); i++)
        if (fields_get(kwargs, steering[i]))
            fields_fail(kwargs, steering[i], "cannot stand beside embeds");
    if (request_format(r)->reasoning_switch && fields_get(kwargs, "enable_thinking"))
        fields_fail(kwargs, "enable_thinking", "cannot stand beside embeds");
}

/* A request_id seeds the sampling, unless there is a seed. */
static void read_request_id(struct request *r, const struct fields *f) {
    const char *id = fields_string(f, "request_id", NULL);
    if (!id)
        return;
    request_name(r->id, id);
    if (strcmp(r->id, id) != 0)
        fields_fail(f, "request_id", "must be 1 to %d printable ASCII characters, with no space",
                    REQUEST_ID_BYTES - 1);
    for (r->sampling.seed = 0; *id; id++)
        r->sampling.seed = rng_at(r->sampling.seed, (unsigned char)*id);
}

static enum status read_generate(struct request *r, const struct http_request *http,
                                 struct buf *whole, struct error *err) {
    (void)whole;
    struct fields f;
    TRY(read_fields(r, http, &f, err));
    TRY(open_kwargs(r, &f));
    struct fields kwargs = fields_child(&f, "model_kwargs");
    request_refuse_unsupported(r, &f, FIELDS_PLAIN);
    request_refuse_unsupported(r, &kwargs, FIELDS_PLAIN);
    read_request_id(r, &f);
    read_modalities(&f, "output_modalities", NULL);
    r->stream = read_streaming(&f);
    r->settings.max_tokens = DEFAULT_MAX_TOKENS;
    request_read_settings(r, &kwargs);
    request_read_max_tokens(r, &kwargs, "max_tokens");
    request_read_max_tokens(r, &kwargs, "max_new_tokens");
    request_read_max_tokens(r, &kwargs, "max_completion_tokens");
    request_read_max_tokens(r, &kwargs, "max_output_tokens");
    TRY(err->code);
    bool has_embeds = r->prompt.tokens != NULL;
    if (has_embeds)
        refuse_other_input(r, &f, &kwargs);
    else
        read_conversation(r, &f, &kwargs);
    TRY(err->code);
    return has_embeds ? request_fit_answer(r, err) : request_plan_generation(r, err);
}

static void write_generated(struct reply *reply) {
    const struct request *r = reply->request;
    struct buf *out = reply->out;
    const struct answer *a = &r->branches[0].answer;
    if (r->stream && a->n_ready == 0)
        return;
    if (r->stream) {
        buf_puts(out, "{\"modality\":\"text\",\"data\":\"");
    } else {
        buf_puts(out, "{\"request_id\":");
        json_out_string(out, r->id);
        buf_puts(out, ",\"outputs\":{\"text\":[{\"data\":\"");
    }
    base64_encode(out, a->text.data, a->n_ready);
    buf_puts(out, r->stream ? "\",\"metadata\":{}}\n" : "\",\"metadata\":{}}]}}\n");
}

static void write_error(struct reply *reply, const struct error *err) {
    struct buf *out = reply->out;
    if (reply->begun) {
        buf_puts(out, "{\"modality\":\"error\",\"data\":\"");
        base64_encode(out, err->text, strlen(err->text));
        buf_printf(out, "\",\"metadata\":{\"status\":%d}}\n", dialect_http_status(err->code));
    } else {
        buf_puts(out, "{\"detail\":");
        json_out_string(out, err->text);
        buf_puts(out, "}\n");
    }
}

const struct dialect generate_dialect = {.read = read_generate,
                                         .write_error = write_error,
                                         .write = write_generated,
                                         .stream_type = "application/x-ndjson"};
