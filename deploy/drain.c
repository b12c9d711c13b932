#include "deploy/drain.h"

#include <stdio.h>
#include <time.h>

#include "deploy/router_client.h"
#include "lib/base/clock.h"
#include "lib/base/flags.h"

#define POLL_NS (100 * NS_PER_MS)
#define REPLY_SECONDS 30

struct drain {
    const char *id, *url, *api_key;
    bool undo, wait;
    double timeout;
};

#define AT(field) offsetof(struct drain, field)

static const struct flag drain_flags[] = {
    {"id", FLAG_STRING, AT(id), "ID", .help = "the member, as /v1/cluster names it"},
    {"undo", FLAG_BOOL, AT(undo), .help = "put it back in its pool"},
    {"url", FLAG_STRING, AT(url), "URL", "http://127.0.0.1:8000",
     .help = "any router that it serves"},
    {"api-key", FLAG_STRING, AT(api_key), "KEY", .help = "that router's key"},
    {"wait", FLAG_BOOL, AT(wait), .fallback = "true",
     .help = "return only when it has no work left, or is ready again"},
    {"timeout", FLAG_REAL, AT(timeout), "SECONDS", "600", .help = "how long to wait for that",
     .max = 86400},
    {0},
};

/* Sets *reached if the member is in that state, and fails if it is no longer there. */
static enum status look(const struct router_client *client, const char *id, const char *state,
                        bool *reached, struct error *err) {
    json_t *cluster = NULL, *member;
    enum status status = router_client_call(client, "/v1/cluster", NULL, &cluster, err);
    size_t i, alive = 0, there = 0;
    json_array_foreach(json_object_get(cluster, "members"), i, member) {
        if (json_says(member, "id", id)) {
            alive += !json_says(member, "state", "gone");
            there += json_says(member, "state", state);
        }
    }
    json_decref(cluster);
    TRY(status);
    *reached = there == alive;
    return alive ? ST_OK : error_set(err, ST_UNAVAILABLE, "%s has left the cluster", id);
}

static enum status await_state(const struct drain *d, const struct router_client *client,
                               const char *state, struct error *err) {
    uint64_t deadline = clock_ns() + (uint64_t)(d->timeout * 1e9);
    struct timespec pause = clock_timespec(POLL_NS);
    for (bool reached = false;; nanosleep(&pause, NULL)) {
        TRY(look(client, d->id, state, &reached, err));
        if (reached) {
            printf("%s is %s\n", d->id, state);
            return ST_OK;
        }
        if (clock_ns() >= deadline)
            return error_set(err, ST_BUSY, "%s is not %s after %g s (--timeout); the order stands",
                             d->id, state, d->timeout);
    }
}

static enum status drain(const struct drain *d, struct error *err) {
    json_t *body = json_pack("{ss}", "id", d->id), *reply = NULL;
    if (!body)
        return error_set(err, ST_INVALID, "the id is not UTF-8");
    struct router_client client = router_client_open(d->url, d->api_key, REPLY_SECONDS);
    const char *route = d->undo ? "/v1/cluster/resume" : "/v1/cluster/drain";
    enum status status = router_client_call(&client, route, body, &reply, err);
    if (status == ST_OK && d->wait)
        status = await_state(d, &client, d->undo ? "ready" : "drained", err);
    router_client_close(&client);
    json_decref(reply);
    json_decref(body);
    return status;
}

int drain_main(int argc, char **argv) {
    struct drain d = {0};
    const struct command command = {
        .name = "tessera drain",
        .summary = "Takes a member out of its pool without killing it. It finishes what it has,\n"
                   "and gets nothing new from any router until --undo or a restart.",
        .groups = &(struct flag_group){"Flags", drain_flags, &d},
        .n_groups = 1,
        .operand = "id",
    };
    flags_parse_or_exit(&command, argc, argv);
    if (!d.id) {
        fputs("tessera drain: name a member (see --help)\n", stderr);
        return 2;
    }
    struct error err;
    if (drain(&d, &err) == ST_OK)
        return 0;
    fprintf(stderr, "tessera drain: %s\n", err.text);
    return 1;
}
