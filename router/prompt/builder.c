#include "router/prompt/builder.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/mem.h"

static void add_stop_token(struct prompt_builder *b, const struct fields *f, json_int_t id) {
    for (uint32_t i = 0; i < b->model.n_stop_tokens; i++)
        if (b->stop_tokens[i] == id)
            return;
    if (id < 0 || id >= b->model.vocab_size || b->model.n_stop_tokens == PROMPT_MAX_STOP_TOKENS)
        fields_fail(f, "eos_token_id", "must be at most %d ids below %" PRIu32,
                    PROMPT_MAX_STOP_TOKENS, b->model.vocab_size);
    else
        b->stop_tokens[b->model.n_stop_tokens++] = (uint32_t)id;
}

static void add_stop_spelling(struct prompt_builder *b, const struct fields *f, const char *token) {
    int32_t id = token ? tokenizer_find(b->tokenizer, token) : -1;
    if (id >= 0)
        add_stop_token(b, f, id);
}

/* The ids in `f`, and the tokenizer's own end tokens. */
static void read_stop_tokens(struct prompt_builder *b, const struct fields *f) {
    const json_t *ids = fields_get(f, "eos_token_id");
    size_t count = json_is_array(ids) ? json_array_size(ids) : ids != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_is_array(ids) ? json_array_get(ids, i) : ids;
        add_stop_token(b, f, json_is_integer(id) ? json_integer_value(id) : -1);
    }
    add_stop_spelling(b, f, json_string_value(json_object_get(b->chat.variables, "eos_token")));
    if (b->family->chatml) {
        add_stop_spelling(b, f, "<|endoftext|>");
        add_stop_spelling(b, f, "<|im_end|>");
    }
    b->model.stop_tokens = b->stop_tokens;
}

static enum status read_generation(struct prompt_builder *b, const char *dir,
                                   const struct fields *text, struct error *err) {
    json_t *file = NULL;
    if (file_exists(dir, "generation_config.json"))
        TRY(json_read_file(dir, "generation_config.json", &file, err));
    struct fields f = {file, err, "generation_config.json: "};
    b->model.sampling = (struct sampling_defaults){
        .temperature = fields_number(&f, "temperature", 0, 100, 1),
        .top_p = fields_number(&f, "top_p", 1e-9, 1, 1),
        .min_p = fields_number(&f, "min_p", 0, 1, 0),
        .repetition_penalty = fields_number(&f, "repetition_penalty", 1e-9, 100, 1),
    };
    int64_t top_k = fields_int(&f, "top_k", -1, INT32_MAX, 0);
    b->model.sampling.top_k = top_k < 0 ? 0 : (uint32_t)top_k;
    read_stop_tokens(b, fields_get(&f, "eos_token_id") ? &f : text);
    json_decref(file);
    return err->code;
}

static enum status read_text_model(struct prompt_builder *b, const struct checkpoint *ckpt,
                                   struct error *err) {
    struct fields text = {ckpt->config, err, "config.json: "};
    if (b->family->text_config)
        text = fields_child(&text, b->family->text_config);
    fields_require(&text, "vocab_size");
    fields_require(&text, "hidden_size");
    b->model.hidden_size = (uint32_t)fields_int(&text, "hidden_size", 1, INT32_MAX, 0);
    fields_require(&text, "max_position_embeddings");
    b->model.vocab_size = (uint32_t)fields_int(&text, "vocab_size", 1, INT32_MAX, 0);
    b->model.max_context = (uint32_t)fields_int(&text, "max_position_embeddings", 1, INT32_MAX, 0);
    TRY(err->code);
    return read_generation(b, ckpt->dir, &text, err);
}

static enum status read_placeholder(struct prompt_builder *b, const struct fields *config) {
    fields_require(config, "image_token_id");
    int32_t id = (int32_t)fields_int(config, "image_token_id", 0, b->model.vocab_size - 1, 0);
    /* Only a special token is safe from a user's text. */
    if (!tokenizer_is_special(b->tokenizer, id))
        fields_fail(config, "image_token_id", "must be a special token of tokenizer.json");
    TRY(config->err->code);
    size_t len;
    const char *spelling = tokenizer_bytes(b->tokenizer, id, &len);
    b->placeholder = xmemdup(spelling, len);
    b->model.placeholder_id = id;
    for (const char *const *token = b->pictures->tokens; *token; token++)
        if (tokenizer_find(b->tokenizer, *token) < 0)
            return error_set(config->err, ST_INVALID, "tokenizer.json has no %s token", *token);
    return ST_OK;
}

/* With no tower, rows can still come as input. */
static enum status find_placeholder(struct prompt_builder *b, const struct checkpoint *ckpt,
                                    struct error *err) {
    struct fields config = {ckpt->config, err, "config.json: "};
    int32_t own = b->family->chatml ? tokenizer_find(b->tokenizer, "<|image_pad|>") : -1;
    b->model.placeholder_id =
        (int32_t)fields_int(&config, "image_token_id", 0, b->model.vocab_size - 1, own);
    return err->code;
}

static enum status read_picture_settings(struct prompt_builder *b, const struct checkpoint *ckpt,
                                         struct error *err) {
    struct picture_settings *s = &b->settings;
    struct fields config = {ckpt->config, err, "config.json: "};
    *s = b->pictures->defaults;
    b->pictures->read_tower(&config, s);
    TRY(read_placeholder(b, &config));

    json_t *file;
    TRY(checkpoint_image_settings(ckpt, &file, err));
    struct fields f = {file, err, "the image processor's "};
    s->filter = (enum resample_filter)fields_int(&f, "resample", RESAMPLE_LANCZOS, RESAMPLE_BICUBIC,
                                                 s->filter);
    if (!fields_bool(&f, "do_resize", true))
        fields_fail(&f, "do_resize", "must be true");
    b->pictures->read(&f, s);
    json_decref(file);
    return err->code;
}

static enum status check_kwarg(const struct picture_rules *rules, const char *key,
                               struct error *err) {
    struct buf known = {0};
    bool found = false;
    for (size_t i = 0; rules && rules->kwargs[i]; i++) {
        found |= strcmp(rules->kwargs[i], key) == 0;
        buf_printf(&known, "%s%s", i ? ", " : "", rules->kwargs[i]);
    }
    if (!found)
        error_set(err, ST_INVALID,
                  "mm_processor_kwargs.%.64s is not supported; this model takes %s", key,
                  rules ? known.data : "no pictures");
    buf_free(&known);
    return found ? ST_OK : ST_INVALID;
}

enum status builder_apply_kwargs(const struct prompt_builder *b, const json_t *kwargs,
                                 struct picture_settings *settings, struct error *err) {
    if (!kwargs || json_is_null(kwargs))
        return ST_OK;
    if (!json_is_object(kwargs))
        return error_set(err, ST_INVALID, "mm_processor_kwargs must be an object");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)kwargs, key, value) {
        TRY(check_kwarg(b->pictures, key, err));
    }
    err->code = ST_OK;
    if (b->pictures)
        b->pictures->read(&(struct fields){kwargs, err, "mm_processor_kwargs."}, settings);
    return err->code;
}

/* A flag that was not given leaves *out NULL. The caller releases *out, after a failure too. */
static enum status parse_flag(const char *name, const char *text, json_t **out, struct error *err) {
    if (!text)
        return ST_OK;
    *out = json_loads(text, 0, NULL);
    return json_is_object(*out) ? ST_OK
                                : error_set(err, ST_INVALID, "--%s must be a JSON object", name);
}

static void find_format(struct prompt_builder *b) {
    chat_format_find(&b->format, &b->chat, b->tokenizer);
    /* Qwen's name for the switch serves for every model. */
    const char *name = b->format.reasoning_switch;
    json_t *given = json_object_get(b->chat.variables, "enable_thinking");
    if (name && given && !json_object_get(b->chat.variables, name))
        json_object_set(b->chat.variables, name, given);
}

struct flag_objects {
    json_t *template_kwargs, *processor_kwargs;
};

static enum status load(struct prompt_builder *b, const struct checkpoint *ckpt,
                        const struct prompt_options *options, struct flag_objects *flags,
                        struct error *err) {
    TRY(parse_flag("default-chat-template-kwargs", options->default_chat_template_kwargs,
                   &flags->template_kwargs, err));
    TRY(parse_flag("mm-processor-kwargs", options->mm_processor_kwargs, &flags->processor_kwargs,
                   err));
    const struct family *family = b->family = family_find(ckpt->model_type, err);
    if (!family || !(b->tokenizer = tokenizer_load(ckpt->dir, err)))
        return err->code;
    b->model.tokenizer = b->tokenizer;
    b->pictures = checkpoint_has_tower(ckpt) ? family->pictures : NULL;
    b->model.takes_pictures = b->pictures != NULL;
    b->model.three_planes = family->three_planes;
    b->chat.content = family->content;
    TRY(chat_open(&b->chat, ckpt->dir, options->chat_template, flags->template_kwargs, err));
    find_format(b);
    err->code = ST_OK;
    TRY(read_text_model(b, ckpt, err));
    TRY(b->pictures ? read_picture_settings(b, ckpt, err) : find_placeholder(b, ckpt, err));
    return builder_apply_kwargs(b, flags->processor_kwargs, &b->settings, err);
}

struct prompt_builder *prompt_builder_open(const struct checkpoint *ckpt,
                                           const struct prompt_options *options,
                                           struct error *err) {
    struct prompt_builder *b = xcalloc(1, sizeof *b);
    struct flag_objects flags = {0};
    if (load(b, ckpt, options, &flags, err) != ST_OK) {
        prompt_builder_close(b);
        b = NULL;
    }
    json_decref(flags.template_kwargs);
    json_decref(flags.processor_kwargs);
    return b;
}

void prompt_builder_close(struct prompt_builder *b) {
    if (!b)
        return;
    chat_close(&b->chat);
    tokenizer_free(b->tokenizer);
    free(b->placeholder);
    free(b);
}

const struct prompt_model *prompt_builder_model(const struct prompt_builder *b) {
    return &b->model;
}
