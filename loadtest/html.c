#include "loadtest/html.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "loadtest/plot.h"
#include "loadtest/report.h"

static const char head[] =
    "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
    "<meta name=\"viewport\" content=\"width=device-width\">\n"
    "<title>Tessera load test</title>\n<style>\n"
    "body{font:15px system-ui,sans-serif;color:#1c2430;background:#fff;max-width:1040px;"
    "margin:2em auto;padding:0 1em}\n"
    "h2{margin-top:1.6em;font-size:1.15em}\n"
    "pre{background:#f4f6f9;padding:1em;border-radius:6px;white-space:pre-wrap;font-size:13px}\n"
    "section{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(400px,100%),1fr));"
    "gap:1.5em}\n"
    "figure{margin:0}figcaption span{margin-left:.8em;font-size:13px}\n"
    "svg text{font-size:12px;fill:#566070}.grid{stroke:#e1e5eb}\n"
    ".line0{color:#1565c0}.line1{color:#d9640a}g{stroke:currentColor;fill:currentColor;"
    "stroke-width:1.5}\n"
    ".limit{color:#b3261e;stroke:#b3261e;stroke-dasharray:5 4}\n"
    "</style></head><body>\n<h1>Tessera load test</h1>\n";

/* Model names and error messages come from the server. */
static void write_escaped(const char *text, FILE *out) {
    fputs("<pre>", out);
    for (; *text; text++) {
        if (*text == '<' || *text == '&')
            fputs(*text == '<' ? "&lt;" : "&amp;", out);
        else
            fputc(*text, out);
    }
    fputs("</pre>\n", out);
}

static void write_summary(const json_t *report, FILE *out) {
    char *text = NULL;
    size_t len;
    FILE *memory = open_memstream(&text, &len);
    if (!memory)
        abort();
    report_print(report, memory);
    fclose(memory);
    write_escaped(text, out);
    free(text);
}

static void write_plots(struct plot *plots, size_t count, const struct plot *common, FILE *out) {
    for (size_t i = 0; i < count; i++) {
        plots[i].rows = common->rows;
        plots[i].x = common->x;
        plots[i].x_title = common->x_title;
        plot_write(&plots[i], out);
    }
}

static void write_timeline(const json_t *report, FILE *out) {
    struct plot plots[] = {
        {"Requests a second",
         .lines = {{"completed", "request_throughput"}, {"failed or wrong", "failure_rate"}}},
        {"Output tokens a second", .lines = {{NULL, "output_throughput"}}},
        {"Time to first token, ms", .lines = {{"p50", "ttft_ms.p50"}, {"p99", "ttft_ms.p99"}}},
        {"Time per output token, ms", .lines = {{"p50", "tpot_ms.p50"}, {"p99", "tpot_ms.p99"}}},
        {"End to end, ms", .lines = {{"p50", "e2el_ms.p50"}, {"p99", "e2el_ms.p99"}}},
    };
    struct plot common = {
        .rows = json_object_get(report, "timeline"), .x = "time_s", .x_title = "seconds"};
    fputs("<section>\n", out);
    write_plots(plots, COUNT_OF(plots), &common, out);
    fputs("</section>\n", out);
}

static json_t *sorted_by_rate(const json_t *trials) {
    json_t *sorted = json_array();
    for (size_t i = 0; i < json_array_size(trials); i++) {
        json_t *trial = json_array_get(trials, i);
        size_t at = 0;
        while (at < i && report_number(json_array_get(sorted, at), "request_rate") <
                             report_number(trial, "request_rate"))
            at++;
        json_array_insert(sorted, at, trial);
    }
    return sorted;
}

static void write_search(const json_t *search, FILE *out) {
    const json_t *limits = json_object_get(search, "limits");
    const char *percentile = json_string_value(json_object_get(search, "percentile"));
    struct plot plots[] = {
        {"Output tokens a second", .lines = {{NULL, "output_throughput"}}},
        {"How busy each pool was", .shares = true,
         .lines = {{"encoders", "pools.encoder.busy"}, {"workers", "pools.worker.busy"}}},
        {"Time to first token, ms", .lines = {{percentile, "ttft_ms"}},
         .limit = report_number(limits, "ttft_ms")},
        {"Time between tokens, ms", .lines = {{percentile, "itl_ms"}},
         .limit = report_number(limits, "itl_ms")},
        {"Time per output token, ms", .lines = {{percentile, "tpot_ms"}},
         .limit = report_number(limits, "tpot_ms")},
        {"End to end, ms", .lines = {{percentile, "e2el_ms"}},
         .limit = report_number(limits, "e2el_ms")},
    };
    json_t *trials = sorted_by_rate(json_object_get(search, "trials"));
    struct plot common = {.rows = trials, .x = "request_rate", .x_title = "requests sent a second"};
    fputs("<h2>Every trial, by rate</h2>\n<section>\n", out);
    write_plots(plots, COUNT_OF(plots), &common, out);
    fputs("</section>\n", out);
    json_decref(trials);
}

void html_write(const json_t *report, FILE *out) {
    const json_t *search = json_object_get(report, "search");
    fputs(head, out);
    write_summary(report, out);
    if (search)
        write_search(search, out);
    fprintf(out, "<h2>%s</h2>\n", search ? "The trial in the summary, over time" : "Over time");
    write_timeline(report, out);
    fputs("<h2>Settings</h2>\n", out);
    char *settings =
        json_dumps(json_object_get(report, "settings"), JSON_INDENT(2) | JSON_REAL_PRECISION(7));
    write_escaped(settings, out);
    free(settings);
    fputs("</body></html>\n", out);
}
