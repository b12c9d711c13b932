/* hub.h: where Hugging Face's standard cache keeps things. No network. Any thread, as long as
 * nobody changes the environment. Returned strings belong to the caller.
 *
 *   CACHE/models--OWNER--NAME/refs/REVISION           holds the commit that a branch or tag names
 *                            /snapshots/COMMIT/FILE   links to a blob
 *                            /blobs/CHECKSUM
 *   CACHE/.locks/models--OWNER--NAME/CHECKSUM.lock    is held by whoever writes that blob */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/error.h"

enum { HUB_COMMIT_LEN = 40 };

struct hub_paths {
    char *repo, *locks;
};

/* The folders of a model, which need not exist. CACHE is $HF_HUB_CACHE, $HF_HOME/hub,
 * $XDG_CACHE_HOME/huggingface/hub or ~/.cache/huggingface/hub. ST_INVALID if the name or the
 * revision is not one that the hub allows; on failure there is nothing to free. */
enum status hub_paths_init(struct hub_paths *paths, const char *name, const char *revision,
                           struct error *err);
void hub_paths_free(struct hub_paths *paths);

/* The folder that holds Hugging Face's settings, such as the token of a login. */
char *hub_home(void);
/* Whether the text is exactly `len` lower-case hex digits, as commits and checksums are. */
bool hub_is_hash(const char *text, size_t len);
/* Whether `model` means a folder, there or not, rather than a name on the hub. */
bool hub_is_path(const char *model);

/* Sets *dir to `model` if that is a folder, or else to the cached snapshot of that name at
 * `revision`. Otherwise ST_NOT_FOUND, with a message that says how to get it. */
enum status hub_locate(const char *model, const char *revision, char **dir, struct error *err);
