#include "proto/member_pages.h"

#include <string.h>

#include "lib/base/macros.h"

static const char healthy[] = "healthy";

const char *member_condition(const struct member_status *status) {
    if (!status->loaded)
        return "loading";
    if (status->leaving)
        return "stopping";
    if (status->drained)
        return status->load.running + status->load.waiting ? "draining" : "drained";
    return status->routers ? healthy : "joining";
}

static void write_metrics(const struct member_status *status, struct buf *out) {
    const Pb__Load *load = &status->load;
    const struct {
        const char *name, *help;
        double value;
    } metrics[] = {
        {"ready", "1 if /health is 200.", member_condition(status) == healthy},
        {"routers", "Routers that this member has joined.", (double)status->routers},
        {"running", "Sequences or tiles being worked on.", load->running},
        {"waiting", "Sequences or tiles in this member's queue.", load->waiting},
        {"backlog", "Prompt tokens not yet prefilled, or patches not yet encoded.",
         (double)load->backlog},
        {"kv_pages_used", "KV pages held by live requests.", load->kv_pages_used},
        {"steps_total", "Steps or batches run.", (double)load->steps},
        {"work_total", "Tokens run, or patches encoded.", (double)load->done},
        {"busy_seconds_total", "Time that the device was at work.", (double)load->busy_us / 1e6},
        {"preemptions_total", "Sequences that gave up their pages.", (double)load->preemptions},
    };
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        const char *name = metrics[i].name;
        buf_printf(out, "# HELP tessera_member_%s %s\n", name, metrics[i].help);
        buf_printf(out, "# TYPE tessera_member_%s %s\n", name,
                   strstr(name, "_total") ? "counter" : "gauge");
        buf_printf(out, "tessera_member_%s %.16g\n", name, metrics[i].value);
    }
}

void member_page(const struct member_status *status, const char *path, struct admin_page *page) {
    bool live = strcmp(path, "/live") == 0;
    if (live || strcmp(path, "/health") == 0) {
        const char *condition = member_condition(status);
        page->status = live || condition == healthy ? 200 : 503;
        page->type = "application/json";
        buf_printf(&page->body, "{\"status\":\"%s\"}", live ? "live" : condition);
    } else if (strcmp(path, "/metrics") == 0) {
        page->status = 200;
        page->type = "text/plain; version=0.0.4; charset=utf-8";
        write_metrics(status, &page->body);
    }
}
