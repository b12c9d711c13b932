/* Reads decision requests with no cluster, for tests/reference. It takes the router's flags, and
 * then a line of JSON in gives one out. {"body"}, as text, gives the "tokens" and "prompts" of its
 * questions; with "probabilities", a list for each, it also gives the "reply". */
#include <stdio.h>

#include "lib/options/common.h"
#include "router/api/decision/decision.h"
#include "router/api/dialect.h"

static void describe(const struct request *r, const struct prompt *prompt, json_t *out) {
    json_t *ids = json_array();
    struct buf text = {0};
    for (uint32_t i = 0; i < prompt->n_tokens; i++) {
        size_t len;
        const char *bytes =
            tokenizer_bytes(r->service->model->tokenizer, (int32_t)prompt->tokens[i], &len);
        buf_append(&text, bytes, len);
        json_array_append_new(ids, json_integer(prompt->tokens[i]));
    }
    json_array_append_new(json_object_get(out, "tokens"), ids);
    json_array_append_new(json_object_get(out, "prompts"), json_stringn(text.data, text.len));
    buf_free(&text);
}

static void answer(const struct decision *d, uint32_t branch, const json_t *given) {
    float p[DECISION_MOST_OPTIONS];
    for (size_t k = 0; k < DECISION_MOST_OPTIONS; k++)
        p[k] = (float)json_number_value(json_array_get(given, k));
    answer_with_probabilities(d->asked[branch], p, d->model->contract->renormalizes);
}

static json_t *decide(const struct service *service, const json_t *line) {
    const json_t *body = json_object_get(line, "body");
    const json_t *probabilities = json_object_get(line, "probabilities");
    struct http_request http = {.body = json_string_value(body),
                                .body_len = json_string_length(body)};
    struct request r;
    struct buf whole = {0};
    struct error err = {0};
    request_init(&r, service, "", UINT32_MAX);
    json_t *out = json_pack("{s[] s[]}", "tokens", "prompts");
    if (decision_dialect.read(&r, &http, &whole, &err) != ST_OK)
        json_object_set_new(out, "error", json_string(err.text));
    for (uint32_t i = 0; i < r.n_branches; i++) {
        describe(&r, &r.branches[i].prompt, out);
        if (probabilities)
            answer(r.state, i, json_array_get(probabilities, i));
    }
    if (probabilities && err.code == ST_OK) {
        decision_dialect.write(&(struct reply){.request = &r, .out = &whole});
        json_object_set_new(out, "reply", json_stringn(whole.data, whole.len));
    }
    buf_free(&whole);
    request_free(&r);
    return out;
}

int main(int argc, char **argv) {
    static struct common_options common;
    static struct router_options options;
    static struct checkpoint ckpt;
    static struct service service = {.options = &options, .max_images = 256};
    const struct flag_group groups[] = {{"Model", common_flags, &common},
                                        {"Router", router_flags, &options}};
    const struct command command = {
        .name = "decide", .summary = "", .groups = groups, .n_groups = 2, .operand = "model"};
    flags_parse_or_exit(&command, argc, argv);
    struct error err = {0};
    if (checkpoint_open(&ckpt, common.model, common.revision, &err) == ST_OK)
        service.builder = prompt_builder_open(&ckpt, &(struct prompt_options){0}, &err);
    service.model = service.builder ? prompt_builder_model(service.builder) : NULL;
    service.root = common.model;
    if (!service.model || decision_model_open(&service, &ckpt, common.lora, &err) != ST_OK) {
        fprintf(stderr, "%s\n", err.text);
        return 1;
    }
    for (json_t *line; (line = json_loadf(stdin, JSON_DISABLE_EOF_CHECK, NULL));) {
        json_t *reply = decide(&service, line);
        json_dumpf(reply, stdout, JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(reply);
        json_decref(line);
    }
    return 0;
}
