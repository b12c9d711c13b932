/* blob.h: brings one file into the cache's blobs/, under its checksum. Main thread. */
#pragma once

#include "deploy/remote.h"

/* Does nothing if the blob is there. Waits for any other process that is fetching it, resumes
 * what an earlier one left, shows progress on standard error, and gives the blob its name only
 * once the checksum is right. The folders must exist. */
enum status blob_fetch(struct remote *remote, const struct remote_file *file,
                       const struct hub_paths *paths, struct error *err);
