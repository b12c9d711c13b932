#include "lib/base/file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/mem.h"

enum status file_read(const char *path, struct buf *out, struct error *err) {
    enum { CHUNK = 1 << 16 };
    FILE *file = fopen(path, "rbe");
    if (!file)
        return error_set(err, errno == ENOENT ? ST_NOT_FOUND : ST_IO, "cannot open %s: %s", path,
                         strerror(errno));
    size_t n;
    do {
        n = fread(buf_reserve(out, CHUNK), 1, CHUNK, file);
        buf_commit(out, n);
    } while (n == CHUNK);
    enum status status = ST_OK;
    if (ferror(file))
        status = error_set(err, ST_IO, "cannot read %s: %s", path, strerror(errno));
    fclose(file);
    return status;
}

bool file_exists(const char *dir, const char *name) {
    char *path = xasprintf("%s/%s", dir, name);
    bool found = access(path, F_OK) == 0;
    free(path);
    return found;
}

char *file_program_dir(void) {
    char *path = realpath("/proc/self/exe", NULL);
    char *slash = path ? strrchr(path, '/') : NULL;
    if (slash)
        *slash = '\0';
    return path;
}
