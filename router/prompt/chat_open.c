/* Finds a checkpoint's chat template, in any of the places where transformers has kept it. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/text/template.h"
#include "router/prompt/chat.h"

static enum status compile(struct chat *chat, const char *source, size_t len, const char *origin,
                           struct error *err) {
    chat->source = xmemdup(source, len);
    chat->template = template_compile(source, len, err);
    return chat->template ? ST_OK : error_prefix(err, "the chat template in %s", origin);
}

static enum status compile_file(struct chat *chat, const char *path, struct error *err) {
    struct buf source = {0};
    enum status status = file_read(path, &source, err);
    if (status == ST_OK)
        status = compile(chat, source.len ? source.data : "", source.len, path, err);
    buf_free(&source);
    return status;
}

/* The setting is a template, or a list of named ones. */
static const json_t *default_template(const json_t *setting) {
    for (size_t i = 0; i < json_array_size(setting); i++) {
        const json_t *entry = json_array_get(setting, i);
        const char *name = json_string_value(json_object_get(entry, "name"));
        if (name && strcmp(name, "default") == 0)
            return json_object_get(entry, "template");
    }
    return setting;
}

static enum status compile_setting(struct chat *chat, const char *dir, const char *name,
                                   struct error *err) {
    if (!file_exists(dir, name))
        return ST_OK;
    json_t *file;
    TRY(json_read_file(dir, name, &file, err));
    const json_t *source = default_template(json_object_get(file, "chat_template"));
    enum status status = ST_OK;
    if (json_is_string(source))
        status = compile(chat, json_string_value(source), json_string_length(source), name, err);
    json_decref(file);
    return status;
}

static enum status find_template(struct chat *chat, const char *dir, struct error *err) {
    if (file_exists(dir, "chat_template.jinja")) {
        char *path = xasprintf("%s/chat_template.jinja", dir);
        enum status status = compile_file(chat, path, err);
        free(path);
        return status;
    }
    static const char *const names[] = {"chat_template.json", "processor_config.json",
                                        "tokenizer_config.json"};
    for (size_t i = 0; i < COUNT_OF(names) && !chat->template; i++)
        TRY(compile_setting(chat, dir, names[i], err));
    return ST_OK;
}

/* Adds bos_token and its like, each given as a string or as an object with a `content`. */
static enum status add_special_tokens(json_t *variables, const char *dir, const char *name,
                                      struct error *err) {
    if (!file_exists(dir, name))
        return ST_OK;
    json_t *file, *value;
    TRY(json_read_file(dir, name, &file, err));
    const char *key;
    json_object_foreach(file, key, value) {
        const char *suffix = strrchr(key, '_');
        json_t *spelling = json_is_object(value) ? json_object_get(value, "content") : value;
        if (suffix && strcmp(suffix, "_token") == 0 && json_is_string(spelling))
            json_object_set(variables, key, spelling);
    }
    json_decref(file);
    return ST_OK;
}

enum status chat_open(struct chat *chat, const char *dir, const char *template_file,
                      json_t *default_kwargs, struct error *err) {
    chat->variables = json_pack("{s:n, s:n}", "tools", "documents");
    TRY(add_special_tokens(chat->variables, dir, "special_tokens_map.json", err));
    TRY(add_special_tokens(chat->variables, dir, "tokenizer_config.json", err));
    if (default_kwargs)
        json_object_update(chat->variables, default_kwargs);
    return template_file ? compile_file(chat, template_file, err) : find_template(chat, dir, err);
}

void chat_close(struct chat *chat) {
    template_free(chat->template);
    free(chat->source);
    json_decref(chat->variables);
}
