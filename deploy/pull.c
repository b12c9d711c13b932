#include "deploy/pull.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "deploy/blob.h"
#include "lib/base/file.h"
#include "lib/base/flags.h"
#include "lib/base/json.h"
#include "lib/base/log.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"

#define CONFIG "config.json"
#define WEIGHTS "model.safetensors"
#define WEIGHTS_INDEX "model.safetensors.index.json"
#define DECISION_CONFIG "decision_config.json"
#define READOUT "readout.safetensors"

/* Everything beside the weights and the config that serving may read. */
static const char *const settings_files[] = {
    "generation_config.json",  "tokenizer.json",           "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.json",       "chat_template.jinja",
    "processor_config.json",   "preprocessor_config.json", DECISION_CONFIG,
    "MODEL_MANIFEST.json",
};

struct pull {
    struct remote remote;
    struct hub_paths paths;
    json_t *fetched; /* each file's checksum, by name */
};

/* Makes the folders above `path`. */
static enum status make_parents(const char *path, struct error *err) {
    char *copy = xstrdup(path);
    enum status status = ST_OK;
    for (char *c = strchr(copy + 1, '/'); c && status == ST_OK; c = strchr(c + 1, '/')) {
        *c = '\0';
        if (mkdir(copy, 0777) != 0 && errno != EEXIST)
            status = error_set(err, ST_IO, "cannot create %s: %s", copy, strerror(errno));
        *c = '/';
    }
    free(copy);
    return status;
}

/* Makes `path` a link to `text`, or a file that holds it, in one step: others may be reading. */
static enum status publish(const char *path, const char *text, bool as_link, struct error *err) {
    TRY(make_parents(path, err));
    char *draft = xasprintf("%s.%08x", path, arc4random());
    bool made = as_link && symlink(text, draft) == 0;
    FILE *file = as_link ? NULL : fopen(draft, "wxe");
    if (file) {
        made = fputs(text, file) >= 0;
        made &= fclose(file) == 0;
    }
    enum status status = ST_OK;
    if (!made || rename(draft, path) != 0) {
        status = error_set(err, ST_IO, "cannot write %s: %s", path, strerror(errno));
        unlink(draft);
    }
    free(draft);
    return status;
}

/* NULL until the file has been fetched. */
static const char *checksum_of(const struct pull *p, const char *name) {
    return json_string_value(json_object_get(p->fetched, name));
}

static enum status fetch(struct pull *p, const char *name, struct error *err) {
    struct remote_file file;
    if (checksum_of(p, name))
        return ST_OK;
    TRY(remote_find(&p->remote, name, &file, err));
    TRY(blob_fetch(&p->remote, &file, &p->paths, err));
    json_object_set_new(p->fetched, name, json_string(file.checksum));
    return ST_OK;
}

/* A shard's name comes from the checkpoint's author, and becomes a path. */
static bool is_shard_name(const char *name) {
    return name && name[0] && name[0] != '.' && !strchr(name, '/');
}

static enum status fetch_shards(struct pull *p, json_t *index, struct error *err) {
    json_t *weight_map = json_object_get(index, "weight_map"), *shard;
    const char *tensor;
    if (json_object_size(weight_map) == 0)
        return error_set(err, ST_INVALID, WEIGHTS_INDEX " has no weight_map");
    json_object_foreach(weight_map, tensor, shard) {
        if (!is_shard_name(json_string_value(shard)))
            return error_set(err, ST_INVALID, WEIGHTS_INDEX " gives %s no plain file name", tensor);
        TRY(fetch(p, json_string_value(shard), err));
    }
    return ST_OK;
}

static enum status fetch_weights(struct pull *p, struct error *err) {
    if (remote_has(&p->remote, DECISION_CONFIG))
        TRY(fetch(p, READOUT, err));
    if (!remote_has(&p->remote, WEIGHTS_INDEX))
        return fetch(p, WEIGHTS, err);
    TRY(fetch(p, WEIGHTS_INDEX, err));
    char *blob = xasprintf("blobs/%s", checksum_of(p, WEIGHTS_INDEX));
    json_t *index = NULL;
    enum status status = json_read_file(p->paths.repo, blob, &index, err);
    if (status == ST_OK)
        status = fetch_shards(p, index, err);
    json_decref(index);
    free(blob);
    return status;
}

static enum status link_file(const struct pull *p, const char *name, struct error *err) {
    char *path = xasprintf("%s/snapshots/%s/%s", p->paths.repo, p->remote.commit, name);
    char *blob = xasprintf("../../blobs/%s", checksum_of(p, name));
    enum status status = publish(path, blob, true, err);
    free(blob);
    free(path);
    return status;
}

/* The config and the ref come last, so that an interrupted pull never looks finished. */
static enum status link_snapshot(const struct pull *p, struct error *err) {
    const char *name;
    json_t *checksum;
    json_object_foreach(p->fetched, name, checksum) {
        if (strcmp(name, CONFIG) != 0)
            TRY(link_file(p, name, err));
    }
    TRY(link_file(p, CONFIG, err));
    if (strcmp(p->remote.revision, p->remote.commit) == 0)
        return ST_OK;
    char *ref = xasprintf("%s/refs/%s", p->paths.repo, p->remote.revision);
    enum status status = publish(ref, p->remote.commit, false, err);
    free(ref);
    return status;
}

static enum status fetch_all(struct pull *p, bool weights, struct error *err) {
    char *blobs = xasprintf("%s/blobs/", p->paths.repo), *locks = xasprintf("%s/", p->paths.locks);
    bool made = make_parents(blobs, err) == ST_OK && make_parents(locks, err) == ST_OK;
    free(blobs);
    free(locks);
    if (!made)
        return err->code;
    TRY(fetch(p, CONFIG, err));
    for (size_t i = 0; i < COUNT_OF(settings_files); i++)
        if (remote_has(&p->remote, settings_files[i]))
            TRY(fetch(p, settings_files[i], err));
    if (weights)
        TRY(fetch_weights(p, err));
    return link_snapshot(p, err);
}

static enum status pull_from_hub(const char *name, const char *revision, bool weights, char **dir,
                                 struct error *err) {
    struct pull p;
    TRY(hub_paths_init(&p.paths, name, revision, err));
    p.fetched = json_object();
    enum status status = remote_open(&p.remote, name, revision, err);
    if (status == ST_OK)
        status = fetch_all(&p, weights, err);
    if (status == ST_OK)
        *dir = xasprintf("%s/snapshots/%s", p.paths.repo, p.remote.commit);
    remote_close(&p.remote);
    json_decref(p.fetched);
    hub_paths_free(&p.paths);
    return status == ST_OK ? ST_OK : error_prefix(err, "cannot pull %s", name);
}

static bool has_weights(const char *dir) {
    if (file_exists(dir, DECISION_CONFIG) != file_exists(dir, READOUT))
        return false;
    if (!file_exists(dir, WEIGHTS_INDEX))
        return file_exists(dir, WEIGHTS);
    json_t *index = NULL, *shard;
    const char *tensor;
    bool whole = json_read_file(dir, WEIGHTS_INDEX, &index, &(struct error){0}) == ST_OK;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, shard) {
        whole = whole && json_is_string(shard) && file_exists(dir, json_string_value(shard));
    }
    json_decref(index);
    return whole;
}

/* What a snapshot lacks, or NULL. Other tools share the cache and fetch only what they use. */
static const char *find_gap(const char *dir, bool weights) {
    json_t *config = NULL;
    if (json_read_file(dir, CONFIG, &config, &(struct error){0}) != ST_OK)
        return CONFIG;
    bool sees = json_is_object(json_object_get(config, "vision_config"));
    json_decref(config);
    if (!file_exists(dir, "tokenizer.json"))
        return "tokenizer.json";
    if (sees && !file_exists(dir, "preprocessor_config.json") &&
        !file_exists(dir, "processor_config.json"))
        return "the image processor's settings";
    return weights && !has_weights(dir) ? "the weights" : NULL;
}

static enum status find_cached(const char *name, const char *revision, bool weights, char **dir,
                               struct error *err) {
    enum status status = hub_locate(name, revision, dir, err);
    if (status == ST_NOT_FOUND)
        return error_set(err, status, "%s is not in the Hugging Face cache", name);
    TRY(status);
    const char *gap = find_gap(*dir, weights);
    if (!gap)
        return ST_OK;
    free(*dir);
    *dir = NULL;
    return error_set(err, ST_NOT_FOUND, "the cached copy of %s lacks %s", name, gap);
}

static bool is_offline(void) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = getenv("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < COUNT_OF(yes); i++)
        if (strcasecmp(value, yes[i]) == 0)
            return true;
    return false;
}

enum status pull_if_needed(const char *model, const char *revision, bool weights, char **dir,
                           struct error *err) {
    if (hub_is_path(model))
        return hub_locate(model, revision, dir, err);
    enum status status = find_cached(model, revision, weights, dir, err);
    if (status != ST_NOT_FOUND)
        return status;
    if (is_offline())
        return error_set(err, status, "%s, and HF_HUB_OFFLINE is set", err->text);
    log_info("%s; pulling it", err->text);
    return pull_from_hub(model, revision, weights, dir, err);
}

struct pull_options {
    const char *model, *revision;
};

static const struct flag pull_flags[] = {
    {"model", FLAG_STRING, offsetof(struct pull_options, model), "NAME",
     .help = "a Hugging Face name, OWNER/MODEL"},
    {"revision", FLAG_STRING, offsetof(struct pull_options, revision), "REV", "main",
     .help = "a branch, tag or commit"},
    {0},
};

int pull_main(int argc, char **argv) {
    struct pull_options options = {0};
    const struct command command = {
        .name = "tessera pull",
        .summary = "Downloads a model into the Hugging Face cache and prints its folder.\n"
                   "Reads HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE.",
        .groups = &(struct flag_group){"Flags", pull_flags, &options},
        .n_groups = 1,
        .operand = "model",
    };
    flags_parse_or_exit(&command, argc, argv);
    if (!options.model) {
        fputs("tessera pull: name a model (see --help)\n", stderr);
        return 2;
    }
    log_init("pull", LOG_LEVEL_INFO);
    struct error err;
    char *dir = NULL;
    if ((is_offline() ? pull_if_needed : pull_from_hub)(options.model, options.revision, true, &dir,
                                                        &err) != ST_OK) {
        fprintf(stderr, "tessera pull: %s\n", err.text);
        return 1;
    }
    puts(dir);
    free(dir);
    return 0;
}
