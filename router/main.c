/* tessera-router: reads the flags, wires the parts together and runs the loop until told to stop.
 */
#include <curl/curl.h>
#include <errno.h>
#include <malloc.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/notify.h"
#include "router/api/api.h"
#include "router/api/service.h"
#include "router/runtime/members.h"

#define TICK_NS (100 * NS_PER_MS)
#define LAST_WRITES_NS NS_PER_S

enum { DESCRIPTORS_FOR_MEMBERS = 512 };

struct router {
    struct common_options common;
    struct router_options options;
    struct service_files files;
    struct http_server *server;
    struct members *members;
    struct api api;
    int signals, ticks;
    uint64_t closes_at, deadline; /* while stopping: for new requests, and for all */
};

static uint64_t to_ns(double seconds) {
    return (uint64_t)(seconds * 1e9);
}

/* As many as were asked for, if the process may open that many files. */
static uint32_t connection_limit(int64_t wanted) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    rlim_t room = files.rlim_cur - MIN(DESCRIPTORS_FOR_MEMBERS, files.rlim_cur / 2);
    if (room < (rlim_t)wanted)
        log_warning("the limit on open files allows only %ju connections", (uintmax_t)room);
    return (uint32_t)MIN(room, (rlim_t)wanted);
}

/* Whoever set one of these for another server believes that this one is guarded too. */
static void warn_of_foreign_keys(const struct api_keys *keys) {
    static const char *const names[] = {"VLLM_API_KEY", "DECISION_API_KEY"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (!keys->count && getenv(names[i]))
            log_warning("%s is not read, so no key is needed: set TESSERA_API_KEY", names[i]);
}

static enum status open_server(struct router *r, struct error *err) {
    const struct router_options *o = &r->options;
    TRY(api_keys_load(&r->api.keys, o, err));
    warn_of_foreign_keys(&r->api.keys);
    r->api.web = web_open();
    struct http_config config = {
        .host = o->host,
        .port = (uint16_t)o->port,
        .max_connections = connection_limit(o->max_connections),
        .tls_chain = o->ssl_certfile,
        .tls_key = o->ssl_keyfile,
        .cors = {o->allowed_origins, o->allowed_methods, o->allowed_headers, o->allow_credentials},
        .max_body_bytes = (size_t)o->max_body_bytes,
        .upload_memory = (size_t)o->body_memory,
        .upload_timeout = o->upload_timeout,
        .slow_reader_timeout = o->slow_reader_timeout,
        .handle = api_handle,
        .refuse_long_body = api_refuse_long_body,
        .is_authorized = api_is_authorized,
        .context = &r->api,
    };
    r->api.server = r->server = http_server_open(&config, err);
    return r->server ? ST_OK : err->code;
}

static uint32_t thread_count(const struct router_options *o) {
    if (o->preprocess_threads)
        return (uint32_t)o->preprocess_threads;
    cpu_set_t cores = {0};
    sched_getaffinity(0, sizeof cores, &cores);
    return (uint32_t)MAX(2, MIN(32, CPU_COUNT(&cores)));
}

static enum status open_cluster(struct router *r, struct error *err) {
    const struct router_options *o = &r->options;
    struct dispatch_config config = {
        .actions = call_actions(),
        .metrics = &r->api.metrics,
        .cross_request_batching = o->enable_cross_request_batching,
        .affinity = r->common.enable_prefix_caching,
        .max_cuts = thread_count(o),
        .pixel_memory = (uint64_t)o->pixel_memory,
        .embedding_memory = (uint64_t)o->embedding_memory,
        .embedding_cache_bytes = (uint64_t)o->embedding_cache_bytes,
        .pool_wait_ns = to_ns(o->pool_wait_timeout),
        .queue_wait_ns = to_ns(o->queue_timeout),
    };
    config.actions.send = members_send;
    r->api.dispatch = dispatch_new(&config);
    r->api.started = time(NULL);
    r->api.readers = task_pool_new(r->server, config.max_cuts);
    r->api.cutters = task_pool_new(r->server, config.max_cuts);
    r->members = members_open(r->server, r->api.dispatch, &r->common, r->api.service.fingerprint,
                              r->api.service.model->hidden_size, err);
    return r->members ? ST_OK : err->code;
}

/* Through a rename, so that whoever polls for the file never reads half of it. */
static enum status write_url_file(const char *path, const char *url, struct error *err) {
    char *partial = xasprintf("%s.partial", path);
    FILE *file = fopen(partial, "we");
    bool written = file && fprintf(file, "%s\n", url) > 0;
    written = file && fclose(file) == 0 && written && rename(partial, path) == 0;
    if (!written) {
        error_set(err, ST_IO, "--url-file %s: %s", path, strerror(errno));
        unlink(partial);
    }
    free(partial);
    return written ? ST_OK : ST_IO;
}

static void on_signal(void *context) {
    struct router *r = context;
    struct signalfd_siginfo signal;
    if (read(r->signals, &signal, sizeof signal) <= 0)
        return;
    uint64_t now = clock_ns();
    bool again = r->api.stopping; /* the second does not wait */
    r->closes_at = now + (again ? 0 : to_ns(r->options.shutdown_delay));
    r->deadline = r->closes_at + (again ? 0 : to_ns(r->options.shutdown_timeout));
    r->api.stopping = true;
    r->api.draining = now >= r->closes_at;
    http_server_end_keep_alive(r->server);
    notify_stopping("finishing the open requests");
    log_info("shutting down, with %u requests open", r->api.n_calls);
}

static void on_tick(void *context) {
    struct router *r = context;
    if (read(r->ticks, &(uint64_t){0}, sizeof(uint64_t)) <= 0)
        return;
    uint64_t now = clock_ns();
    dispatch_tick(r->api.dispatch, now);
    notify_alive();
    r->api.draining = r->api.stopping && now >= r->closes_at;
    if (r->api.draining && now >= r->deadline) {
        r->api.out_of_time = true;
        dispatch_fail_all(
            r->api.dispatch,
            &(struct error){ST_UNAVAILABLE, "the router shut down before the answer was complete"});
    }
}

static bool is_finished(const struct router *r) {
    return r->api.draining && r->api.n_calls == 0 &&
           (http_server_idle(r->server) || clock_ns() >= r->deadline + LAST_WRITES_NS);
}

static enum status serve(struct router *r, struct error *err) {
    TRY(service_open(&r->api.service, &r->files, &r->common, &r->options, err));
    TRY(open_server(r, err));
    TRY(open_cluster(r, err));
    struct itimerspec every_tick = {clock_timespec(TICK_NS), clock_timespec(TICK_NS)};
    timerfd_settime(r->ticks, 0, &every_tick, NULL);
    http_server_watch(r->server, r->ticks, on_tick, r);
    http_server_watch(r->server, r->signals, on_signal, r);

    const char *url = http_server_url(r->server);
    if (r->options.url_file)
        TRY(write_url_file(r->options.url_file, url, err));
    log_info("serving %s at %s; members join at %s", r->api.service.name, url,
             members_url(r->members));
    notify_ready(url);
    while (!is_finished(r))
        http_server_poll(r->server, !dispatch_send_rows(r->api.dispatch));
    return ST_OK;
}

static void close_router(struct router *r) {
    http_server_close(r->server);
    members_close(r->members);
    task_pool_free(r->api.readers);
    task_pool_free(r->api.cutters);
    task_pool_free(r->api.fetchers);
    dispatch_free(r->api.dispatch);
    api_keys_free(&r->api.keys);
    web_close(&r->api.web);
    service_close(&r->api.service, &r->files);
}

/* Before any thread starts, so that all of them leave these signals to the loop. */
static int catch_stop_signals(void) {
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGTERM);
    sigaddset(&stops, SIGINT);
    sigprocmask(SIG_BLOCK, &stops, NULL);
    signal(SIGPIPE, SIG_IGN);
    return signalfd(-1, &stops, SFD_CLOEXEC | SFD_NONBLOCK);
}

int main(int argc, char **argv) {
    struct router r = {.signals = catch_stop_signals(),
                       .ticks = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)};
    const struct flag_group groups[] = {{"Model and cluster", common_flags, &r.common},
                                        {"Router", router_flags, &r.options}};
    const struct command command = {
        .name = "tessera-router",
        .summary = "Serves MODEL's HTTP API, with the encoders and workers that join it.",
        .groups = groups,
        .n_groups = COUNT_OF(groups),
        .operand = "model"};
    flags_parse_or_exit(&command, argc, argv);
    log_init("router", r.common.log_level);
    /* Keeps freed bodies, pixels and rows for reuse: fresh pages cost more than filling them. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 128 << 20);
    curl_global_init(CURL_GLOBAL_DEFAULT);

    struct error err = {0};
    enum status status = serve(&r, &err);
    close_router(&r);
    if (status != ST_OK)
        log_error("%s", err.text);
    return status != ST_OK;
}
