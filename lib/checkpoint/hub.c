#include "lib/checkpoint/hub.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/mem.h"

#define NAME_CHARS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-"

static const char *setting(const char *variable) {
    const char *value = getenv(variable);
    return value && *value ? value : NULL;
}

/* Joins the two, expanding a leading ~ as Hugging Face's own client does. */
static char *expand(const char *path, const char *tail) {
    if (path[0] != '~' || (path[1] && path[1] != '/'))
        return xasprintf("%s%s", path, tail);
    const char *home = setting("HOME");
    struct passwd entry, *found = NULL;
    char space[4096];
    if (!home && getpwuid_r(getuid(), &entry, space, sizeof space, &found) == 0 && found)
        home = found->pw_dir;
    return xasprintf("%s%s%s", home ? home : "", path + 1, tail);
}

char *hub_home(void) {
    const char *home = setting("HF_HOME"), *caches = setting("XDG_CACHE_HOME");
    return home ? expand(home, "") : expand(caches ? caches : "~/.cache", "/huggingface");
}

static char *cache_dir(void) {
    const char *cache = setting("HF_HUB_CACHE");
    if (cache)
        return expand(cache, "");
    char *home = hub_home(), *dir = xasprintf("%s/hub", home);
    free(home);
    return dir;
}

/* Counts the parts between slashes; 0 if any is empty, hidden or holds another character. */
static size_t count_parts(const char *text, const char *allowed) {
    for (size_t parts = 1;; parts++) {
        size_t len = strspn(text, allowed);
        if (len == 0 || text[0] == '.' || (text[len] && text[len] != '/'))
            return 0;
        if (!text[len])
            return parts;
        text += len + 1;
    }
}

static bool is_name(const char *name) {
    size_t parts = count_parts(name, NAME_CHARS);
    /* "--" stands for the slash in a folder's name, so two names could otherwise share one. */
    return (parts == 1 || parts == 2) && !strstr(name, "--");
}

static bool is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool hub_is_hash(const char *text, size_t len) {
    return strspn(text, "0123456789abcdef") == len && !text[len];
}

bool hub_is_path(const char *model) {
    return is_folder(model) || !is_name(model);
}

enum status hub_paths_init(struct hub_paths *paths, const char *name, const char *revision,
                           struct error *err) {
    *paths = (struct hub_paths){0};
    if (!is_name(name))
        return error_set(err, ST_INVALID, "'%s' is not a Hugging Face name, which is OWNER/MODEL",
                         name);
    if (!count_parts(revision, NAME_CHARS "+=@"))
        return error_set(err, ST_INVALID, "'%s' is not a branch, a tag or a commit", revision);
    int owner = (int)strcspn(name, "/");
    char *folder = name[owner] ? xasprintf("models--%.*s--%s", owner, name, name + owner + 1)
                               : xasprintf("models--%s", name);
    char *cache = cache_dir();
    paths->repo = xasprintf("%s/%s", cache, folder);
    paths->locks = xasprintf("%s/.locks/%s", cache, folder);
    free(cache);
    free(folder);
    return ST_OK;
}

void hub_paths_free(struct hub_paths *paths) {
    free(paths->repo);
    free(paths->locks);
}

/* NULL if the cache has no such snapshot. */
static char *find_snapshot(const char *repo, const char *revision) {
    struct buf ref = {0};
    struct error absent;
    char *ref_path = xasprintf("%s/refs/%s", repo, revision), *dir = NULL;
    const char *commit = revision;
    if (!hub_is_hash(revision, HUB_COMMIT_LEN) && file_read(ref_path, &ref, &absent) == ST_OK) {
        ref.data[strcspn(ref.data, "\r\n")] = '\0';
        commit = ref.data;
    }
    if (hub_is_hash(commit, HUB_COMMIT_LEN))
        dir = xasprintf("%s/snapshots/%s", repo, commit);
    if (dir && !is_folder(dir)) {
        free(dir);
        dir = NULL;
    }
    free(ref_path);
    buf_free(&ref);
    return dir;
}

enum status hub_locate(const char *model, const char *revision, char **dir, struct error *err) {
    *dir = is_folder(model) ? xstrdup(model) : NULL;
    if (*dir)
        return ST_OK;
    if (!is_name(model))
        return error_set(err, ST_NOT_FOUND, "there is no folder %s", model);
    struct hub_paths paths;
    TRY(hub_paths_init(&paths, model, revision, err));
    *dir = find_snapshot(paths.repo, revision);
    hub_paths_free(&paths);
    if (*dir)
        return ST_OK;
    bool is_main = strcmp(revision, "main") == 0;
    return error_set(err, ST_NOT_FOUND,
                     "%s is neither a folder nor in the Hugging Face cache; run `tessera pull "
                     "%s%s%s`",
                     model, model, is_main ? "" : " --revision ", is_main ? "" : revision);
}
