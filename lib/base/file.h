/* file.h: whole files and paths. Any thread. Returned strings belong to the caller. */
#pragma once

#include <stdbool.h>

#include "lib/base/buf.h"
#include "lib/base/error.h"

/* Appends the file's bytes. ST_NOT_FOUND if it does not exist, else ST_IO; both name the path. */
enum status file_read(const char *path, struct buf *out, struct error *err);
bool file_exists(const char *dir, const char *name);
/* The folder that holds the running program, with links resolved; NULL if /proc cannot say. */
char *file_program_dir(void);
