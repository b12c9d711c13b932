#include "deploy/probe_report.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/macros.h"

#define LABEL "%-15s"

static void print_count(const char *label, const json_t *value) {
    if (json_is_integer(value))
        printf(LABEL "%lld\n", label, json_integer_value(value));
    else
        printf(LABEL "-\n", label);
}

static void print_size(const char *label, const json_t *size) {
    printf(LABEL "%lldx%lld\n", label, json_integer_value(json_object_get(size, "width")),
           json_integer_value(json_object_get(size, "height")));
}

void probe_report_plan(const json_t *plan) {
    const json_t *image = json_array_get(json_object_get(plan, "images"), 0);
    if (image) {
        print_size("size", json_object_get(image, "original"));
        print_size("resized", json_object_get(image, "resized"));
        print_count("tiles", json_object_get(image, "tiles"));
        print_count("image rows", json_object_get(image, "rows"));
    } else {
        printf(LABEL "no picture\n" LABEL "0\n" LABEL "0\n", "size", "tiles", "image rows");
    }
    print_count("prompt length", json_object_get(plan, "count"));
    print_count("last position", json_object_get(plan, "last_position"));
    fflush(stdout); /* the answer may be long in coming, or never come */
}

/* The header is a list of `stage;dur=milliseconds`. */
static void print_stages(const char *timing) {
    for (const char *at = timing; *(at += strspn(at, ", ")); at += strcspn(at, ",")) {
        const char *duration = memmem(at, strcspn(at, ","), "dur=", 4);
        char stage[32] = {0};
        for (size_t i = 0; i < MIN(strcspn(at, ";,"), sizeof stage - 1); i++)
            stage[i] = at[i] == '_' ? ' ' : at[i];
        if (duration)
            printf(LABEL "%.1f ms\n", stage, strtod(duration + 4, NULL));
    }
}

static const json_t *first_choice(const json_t *completion) {
    return json_array_get(json_object_get(completion, "choices"), 0);
}

void probe_report_answer(const json_t *completion, const char *timing, double total_ms) {
    const json_t *choice = first_choice(completion);
    const json_t *text = json_object_get(json_object_get(choice, "message"), "content");
    const char *finish = json_string_value(json_object_get(choice, "finish_reason"));
    print_stages(timing);
    printf(LABEL "%.1f ms\n", "round trip", total_ms);
    printf(LABEL "%zu (%s)\n", "answer length",
           json_array_size(json_object_get(choice, "token_ids")), finish ? finish : "-");
    printf(LABEL "%s\n", "answer", json_is_string(text) ? json_string_value(text) : "-");
}

void probe_report_decision(const json_t *reply, const json_t *answer, const char *timing,
                           double total_ms) {
    double yes = json_number_value(json_object_get(answer, "noul"));
    print_count("prompt length", json_object_get(json_object_get(reply, "usage"), "input_tokens"));
    print_stages(timing);
    printf(LABEL "%.1f ms\n", "round trip", total_ms);
    printf(LABEL "%s (probability %.4f)\n", "answer", yes > 0.5 ? "yes" : "no", MAX(yes, 1 - yes));
}

enum status probe_read_ids(const char *path, json_t **ids, struct error *err) {
    static const char apart[] = "[], \t\r\n";
    struct buf text = {0};
    *ids = json_array();
    enum status status = file_read(path, &text, err);
    char *at = text.data;
    while (status == ST_OK && *(at += strspn(at, apart))) {
        if (isdigit((unsigned char)*at))
            json_array_append_new(*ids, json_integer(strtoll(at, &at, 10)));
        else
            status = error_set(err, ST_INVALID, "byte %td of %s is not part of a token id",
                               at - text.data, path);
    }
    if (status == ST_OK && json_array_size(*ids) == 0)
        status = error_set(err, ST_INVALID, "%s holds no token ids", path);
    buf_free(&text);
    return status;
}

static void print_id(const char *before, const json_t *id) {
    if (id)
        printf("%s%lld", before, json_integer_value(id));
    else
        printf("%sthe end", before);
}

bool probe_report_ids(const json_t *expected, const json_t *completion) {
    const json_t *prompt = json_object_get(completion, "prompt_token_ids");
    const json_t *answer = json_object_get(first_choice(completion), "token_ids");
    size_t n_prompt = json_array_size(prompt), n = MAX(n_prompt, json_array_size(expected));
    for (size_t i = 0; i < n; i++) {
        bool in_prompt = i < n_prompt;
        size_t index = in_prompt ? i : i - n_prompt;
        const json_t *got = json_array_get(in_prompt ? prompt : answer, index);
        if (json_equal(got, json_array_get(expected, i)))
            continue;
        printf(LABEL "first differ at index %zu of the %s", "ids", index,
               in_prompt ? "prompt" : "answer");
        print_id(": expected ", json_array_get(expected, i));
        print_id(", got ", got);
        putchar('\n');
        return false;
    }
    printf(LABEL "identical (%zu of the prompt, %zu of the answer)\n", "ids", n_prompt,
           n - n_prompt);
    return true;
}
