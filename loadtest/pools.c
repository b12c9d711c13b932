#include "loadtest/pools.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"

/* NaN if the series is absent. Its "# TYPE" line stands before it, so it is never the first. */
static double read_series(const char *metrics, const char *name, const char *rest) {
    char start[96];
    int len = snprintf(start, sizeof start, "\ntessera_%s%s ", name, rest);
    const char *line = strstr(metrics, start);
    return line ? strtod(line + len, NULL) : NAN;
}

static double growth(const char *before, const char *after, const char *name, const char *rest) {
    return read_series(after, name, rest) - read_series(before, name, rest);
}

json_t *pools_json(const char *before, const char *after, double seconds) {
    static const struct {
        const char *role, *label, *queue;
    } pools[] = {{"encoder", "{role=\"encoder\"}", "tile_queue_time_seconds"},
                 {"worker", "{role=\"worker\"}", "request_queue_time_seconds"}};
    json_t *json = json_object();
    for (size_t i = 0; before && after && i < COUNT_OF(pools); i++) {
        const char *label = pools[i].label, *queue = pools[i].queue;
        double members =
            (read_series(before, "members", label) + read_series(after, "members", label)) / 2;
        double busy = growth(before, after, "busy_seconds_total", label) / seconds / members;
        double waits = growth(before, after, queue, "_count");
        double wait_ms = waits > 0 ? 1000 * growth(before, after, queue, "_sum") / waits : 0;
        if (isfinite(busy) && busy >= 0)
            json_object_set_new(json, pools[i].role,
                                json_pack("{s:f,s:f,s:f}", "members", members, "busy", busy,
                                          "mean_queue_ms", wait_ms));
    }
    if (json_object_size(json))
        return json;
    json_decref(json);
    return json_null();
}
