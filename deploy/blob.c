#include "deploy/blob.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"

struct download {
    const struct remote_file *file;
    char *blob, *partial;
    int fd;
    uint64_t have;                    /* bytes in the partial file */
    uint64_t fetched;                 /* by this process */
    uint64_t started_ns, reported_ns; /* for progress */
    bool on_terminal;
};

static enum status cannot(const char *verb, const char *path, struct error *err) {
    return error_set(err, ST_IO, "cannot %s %s: %s", verb, path, strerror(errno));
}

static void show_progress(struct download *d) {
    uint64_t now = clock_ns();
    if (now - d->reported_ns < (d->on_terminal ? 200 * NS_PER_MS : 5 * NS_PER_S))
        return;
    d->reported_ns = now;
    char line[300];
    snprintf(line, sizeof line, "%s: %.0f of %.0f MB (%.0f%%), %.1f MB/s", d->file->name,
             (double)d->have / 1e6, (double)d->file->size / 1e6,
             100 * (double)d->have / (double)d->file->size,
             (double)d->fetched / 1e6 / clock_seconds(now - d->started_ns));
    if (d->on_terminal)
        fprintf(stderr, "\r%s\033[K", line);
    else
        log_info("%s", line);
}

static enum status store(void *context, uint64_t offset, const char *data, size_t len,
                         struct error *err) {
    struct download *d = context;
    if (offset + len > d->file->size)
        return error_set(err, ST_INVALID, "it is longer than the %" PRIu64 " bytes listed",
                         d->file->size);
    for (size_t done = 0; done < len;) {
        ssize_t n = pwrite(d->fd, data + done, len - done, (off_t)(offset + done));
        if (n < 0)
            return cannot("write", d->partial, err);
        done += (size_t)n;
    }
    d->have = offset + len;
    d->fetched += len;
    show_progress(d);
    return ST_OK;
}

/* Only attempts that get no further count against the limit: a long download may break often. */
static enum status download_rest(struct remote *remote, struct download *d, struct error *err) {
    uint64_t furthest = d->have;
    for (int failures = 0; d->have < d->file->size;) {
        enum status status = remote_read(remote, d->file, d->have, store, d, err);
        if (d->on_terminal)
            fputs("\r\033[K", stderr);
        if (d->have == d->file->size && status != ST_INVALID)
            break;
        if (status == ST_OK)
            status = error_set(err, ST_BUSY, "it ended after %" PRIu64 " of %" PRIu64 " bytes",
                               d->have, d->file->size);
        failures = d->have > furthest ? 0 : failures + 1;
        furthest = d->have > furthest ? d->have : furthest;
        if ((status != ST_BUSY && status != ST_UNAVAILABLE) || !remote_pause(failures, err))
            return status;
    }
    return ST_OK;
}

/* ST_INVALID, with the file emptied, if its content is wrong. */
static enum status verify(struct download *d, struct error *err) {
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    EVP_DigestInit_ex(hash, d->file->lfs ? EVP_sha256() : EVP_sha1(), NULL);
    char chunk[1 << 16];
    if (!d->file->lfs) /* git hashes this header, with its NUL, before the content */
        EVP_DigestUpdate(hash, chunk,
                         (size_t)snprintf(chunk, 32, "blob %" PRIu64, d->file->size) + 1);
    ssize_t n;
    for (off_t at = 0; (n = pread(d->fd, chunk, sizeof chunk, at)) > 0; at += n)
        EVP_DigestUpdate(hash, chunk, (size_t)n);
    enum status status = n < 0 ? cannot("read", d->partial, err) : ST_OK;

    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned len = 0;
    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    EVP_DigestFinal_ex(hash, digest, &len);
    EVP_MD_CTX_free(hash);
    for (size_t i = 0; i < len; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    if (status != ST_OK || strcmp(hex, d->file->checksum) == 0)
        return status;
    d->have = 0;
    if (ftruncate(d->fd, 0) != 0)
        return cannot("empty", d->partial, err);
    return error_set(err, ST_INVALID, "its checksum is %s, but the hub lists %s", hex,
                     d->file->checksum);
}

static enum status complete(struct remote *remote, struct download *d, struct error *err) {
    bool resumed = d->have > 0;
    bool small = d->file->size < 1000000;
    log_info("%s %s (%.1f %s)", resumed ? "resuming" : "fetching", d->file->name,
             (double)d->file->size / (small ? 1e3 : 1e6), small ? "kB" : "MB");
    d->started_ns = d->reported_ns = clock_ns();
    TRY(download_rest(remote, d, err));
    enum status status = verify(d, err);
    if (status == ST_INVALID && resumed) {
        log_warning("what was left of %s was damaged; starting again", d->file->name);
        TRY(download_rest(remote, d, err));
        status = verify(d, err);
    }
    TRY(status);
    /* A blob is trusted for its name, so its bytes must reach the disk first. */
    if (fsync(d->fd) != 0 || rename(d->partial, d->blob) != 0)
        return cannot("write", d->blob, err);
    return ST_OK;
}

static bool is_cached(const struct download *d) {
    struct stat info;
    return stat(d->blob, &info) == 0 && (uint64_t)info.st_size == d->file->size;
}

static enum status fetch_locked(struct remote *remote, struct download *d, struct error *err) {
    if (is_cached(d))
        return ST_OK;
    d->fd = open(d->partial, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (d->fd < 0)
        return cannot("create", d->partial, err);
    d->have = (uint64_t)lseek(d->fd, 0, SEEK_END);
    enum status status = complete(remote, d, err);
    close(d->fd);
    if (status != ST_OK && d->have == 0)
        unlink(d->partial);
    return status;
}

static enum status lock_and_fetch(struct remote *remote, struct download *d, const char *path,
                                  struct error *err) {
    int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock < 0)
        return cannot("create", path, err);
    if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        log_info("waiting for another process that is fetching %s", d->file->name);
    enum status status =
        flock(lock, LOCK_EX) == 0 ? fetch_locked(remote, d, err) : cannot("lock", path, err);
    close(lock);
    return status;
}

enum status blob_fetch(struct remote *remote, const struct remote_file *file,
                       const struct hub_paths *paths, struct error *err) {
    struct download d = {.file = file, .on_terminal = isatty(STDERR_FILENO)};
    d.blob = xasprintf("%s/blobs/%s", paths->repo, file->checksum);
    d.partial = xasprintf("%s.incomplete", d.blob);
    char *lock = xasprintf("%s/%s.lock", paths->locks, file->checksum);
    enum status status = is_cached(&d) ? ST_OK : lock_and_fetch(remote, &d, lock, err);
    free(lock);
    free(d.partial);
    free(d.blob);
    return status == ST_OK ? ST_OK : error_prefix(err, "%s", file->name);
}
