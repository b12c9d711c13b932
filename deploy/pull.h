/* pull.h: `tessera pull`, which brings the files that serving needs into the standard Hugging
 * Face cache. Any number of processes may pull at once. Main thread. */
#pragma once

#include <stdbool.h>

#include "lib/base/error.h"

/* Sets *dir, which the caller frees, to the folder of `model`. Goes to the network only for a
 * name whose snapshot is absent or lacks a file; without `weights` it leaves those out. */
enum status pull_if_needed(const char *model, const char *revision, bool weights, char **dir,
                           struct error *err);

/* The command; returns its exit status. */
int pull_main(int argc, char **argv);
