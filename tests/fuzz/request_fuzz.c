/* A line of MODEL PATH CONTENT-TYPE, and a body. A JSON one may be followed by a NUL and what the
 * model answers. The request is read and answered as call.c would, and must get JSON or a refusal.
 * seeds.py makes the models. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "router/api/api.h"
#include "router/api/service.h"
#include "tests/fuzz/fuzz.h"

FUZZ_AS_JSON

enum { MAX_MODEL_LEN = 2048, MAX_READOUT = 256, ANSWERED_BRANCHES = 3 };

static struct router_options options;
static struct model {
    const char *name;
    enum contract_choice contract;
    struct service_files files;
    struct service service;
} models[] = {{.name = "tags"},
              {.name = "actions"},
              {.name = "minicpm"},
              {.name = "smolvlm"},
              {.name = "d3"},
              {"cua", .contract = CONTRACT_CUA_TEXT},
              {"screen", .contract = CONTRACT_CUA_SCREENSHOT}};

int LLVMFuzzerInitialize(int *argc, char ***argv) { /* NOLINT(readability-non-const-parameter) */
    (void)argc, (void)argv;
    char *flags[] = {"", "--max-image-pixels=20000", "--limit-mm-per-prompt=image=4", NULL};
    struct flag_group group = {"", router_flags, &options};
    flags_parse_or_exit(&(struct command){"", .groups = &group, .n_groups = 1}, 3, flags);
    char *here = file_program_dir();
    for (struct model *m = models; m < models + COUNT_OF(models); m++) {
        struct common_options common = {.model = xasprintf("%s/../../models/%s", here, m->name)};
        options.decision_contract = m->contract;
        struct error err = {0};
        if (service_open(&m->service, &m->files, &common, &options, &err) != ST_OK)
            fuzz_fail(m->name, 0, err.text);
    }
    free(here);
    return 0;
}

/* Each line, less what frames an event. */
static void require_json(const struct buf *reply) {
    for (char *line, *rest = reply->data; (line = strsep(&rest, "\n"));) {
        line += strncmp(line, "data: ", 6) == 0 ? 6 : 0;
        json_error_t why;
        json_t *json = json_loads(line, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &why);
        if (!json && *line && strcmp(line, "[DONE]") != 0 &&
            json_error_code(&why) != json_error_null_byte_in_key)
            fuzz_fail(why.text, why.position, line);
        json_decref(json);
    }
}

static void write_piece(const struct dialect *dialect, struct reply *reply, struct branch *b) {
    if (!reply->request->stream)
        return;
    reply->branch = b;
    dialect->write(reply);
    reply->begun = b->begun = true;
    answer_sent(&b->answer);
}

static void generate(const struct dialect *dialect, struct reply *reply, struct branch *b,
                     struct token_list said) {
    for (size_t i = 0; i < MAX(said.len, 1) && !b->answer.finish; i++) {
        Pb__Output output = PB__OUTPUT__INIT;
        output.has_token = true;
        output.token = said.len ? (uint32_t)said.ids[i] : 0;
        answer_push(&b->answer, &output);
        if (!b->answer.finish)
            write_piece(dialect, reply, b);
    }
    answer_close(&b->answer);
    reply->last = b + 1 == reply->request->branches + reply->request->n_branches;
    write_piece(dialect, reply, b);
}

static void answer(const struct dialect *dialect, struct request *r, struct reply *reply,
                   struct token_list said, struct error *err) {
    static float logits[MAX_READOUT] = {1, -2, 3};
    for (uint32_t i = 0; i < r->n_branches && err->code == ST_OK; i++) {
        struct branch *b = &r->branches[i];
        for (uint32_t t = 0; t < b->prompt.n_tokens; t++)
            REQUIRE(b->prompt.tokens[t] < r->service->model->vocab_size);
        if (dialect->take) {
            Pb__Output output = {.n_logits = b->settings.readout->n_rows, .logits = logits};
            dialect->take(r, i, &output, err);
        } else {
            generate(dialect, reply, b, i < ANSWERED_BRANCHES ? said : (struct token_list){0});
        }
    }
    if (!r->stream && err->code == ST_OK)
        dialect->write(reply);
}

static void serve(const struct service *service, const struct dialect *dialect,
                  const struct http_request *http, struct token_list said) {
    struct request r;
    struct buf out = {0};
    struct error err = {0};
    struct reply reply = {.request = &r, .out = &out};
    request_init(&r, service, "id", MAX_MODEL_LEN);
    enum status status = dialect->read(&r, http, &out, &err);
    REQUIRE(status == err.code);
    if (status == ST_OK && dialect->write && !dialect->take)
        request_branch_choices(&r);
    json_decref(r.json);
    r.json = NULL;
    if (status == ST_OK && dialect->write)
        answer(dialect, &r, &reply, said, &err);
    if (err.code != ST_OK && !r.downloads.awaited) {
        fuzz_require_refusal(&err);
        dialect->write_error(&reply, &err);
    }
    require_json(&out);
    request_free(&r);
    buf_free(&out);
}

static void try_route(const struct service *service, const struct dialect *dialect,
                      const char *type, const uint8_t *data, size_t size) {
    struct http_request http = {.content_type = type, .request_id = ""};
    struct piece json = {0};
    struct token_list said = {0};
    if (strstr(type, "json")) {
        json = fuzz_take(&data, &size, '\0');
        if (tokenizer_encode(service->model->tokenizer, (const char *)data, size,
                             (struct encode_options){0}, &said, &(struct error){0}) != ST_OK)
            said.len = 0;
    }
    http.body = json.data ? json.data : (const char *)data;
    http.body_len = json.data ? json.len : size;
    serve(service, dialect, &http, said);
    free(said.ids);
    free(json.data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct piece first = fuzz_take(&data, &size, '\n');
    char *line = xmemdup(first.data, first.len), *type = line;
    const char *name = strsep(&type, " "), *path = strsep(&type, " ");
    const struct dialect *dialect = type ? api_dialect(path) : NULL;
    for (size_t i = 0; dialect && i < COUNT_OF(models); i++)
        if (strcmp(models[i].name, name) == 0)
            try_route(&models[i].service, dialect, type, data, size);
    free(line);
    free(first.data);
    return 0;
}
