#include "router/api/decision/model.h"

#include <float.h>
#include <stdlib.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/hub.h"
#include "lib/checkpoint/settings.h"
#include "lib/text/resplit.h"
#include "router/api/decision/codes.h"
#include "router/api/decision/decision.h"

#define CUA_NAME "cua-s1-4b-0.2"
#define CUA_IDENTITY "cua-ai/" CUA_NAME "@16818868b0cc7813808aae4e87b417657046ab79"

enum {
    D3_TOKENS = 32768,
    D3_PIXELS = 1638400,
    CUA_TEXT_TOKENS = 16384,
    CUA_SCREENSHOT_TOKENS = 4096,
    CUA_PIXELS = 1 << 24,
    LEAST_PIXELS = 65536,
};

/* Qwen3.5's own pattern keeps combining marks with their letters. */
static const char qwen2_words[] =
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|"
    " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

/* Leaves *out NULL if the file is not there. */
static enum status read_optional(const char *dir, const char *name, json_t **out,
                                 struct error *err) {
    *out = NULL;
    return file_exists(dir, name) ? json_read_file(dir, name, out, err) : ST_OK;
}

/* Both contracts' servers load theirs through AutoTokenizer, whose Qwen2 class has a pattern of its
 * own, whatever tokenizer.json says. */
static enum status open_tokenizer(struct decision_model *m, const struct prompt_model *model,
                                  const char *dir, struct error *err) {
    if ((uint32_t)tokenizer_size(model->tokenizer) > model->vocab_size)
        return error_set(err, ST_INVALID, "tokenizer.json has more tokens than vocab_size");
    json_t *config;
    TRY(read_optional(dir, "tokenizer_config.json", &config, err));
    const json_t *class = json_object_get(config, "tokenizer_class");
    bool is_qwen2 =
        request_is_word(class, "Qwen2Tokenizer") || request_is_word(class, "Qwen2TokenizerFast");
    json_decref(config);
    m->resplit = is_qwen2 ? resplit_new(model->tokenizer, qwen2_words, err) : NULL;
    m->tokenizer = is_qwen2 ? m->resplit : model->tokenizer;
    return m->tokenizer ? ST_OK : err->code;
}

/* The contract's sizes stand in for the checkpoint's, under --mm-processor-kwargs. */
static void set_picture_sizes(struct decision_model *m, const struct service *s, int most) {
    m->picture_sizes =
        json_pack("{s{si si}}", "size", "shortest_edge", LEAST_PIXELS, "longest_edge", most);
    const char *flag = s->options->mm_processor_kwargs;
    json_t *given = flag ? json_loads(flag, 0, NULL) : NULL;
    json_object_update_recursive(m->picture_sizes, given);
    json_decref(given);
    struct fields f = {.object = m->picture_sizes, .err = &(struct error){0}};
    struct fields size = fields_child(&f, "size");
    m->max_pixels = (uint32_t)fields_int(&f, "max_pixels", 1, UINT32_MAX,
                                         fields_int(&size, "longest_edge", 1, UINT32_MAX, most));
}

static enum status read_d3_config(struct decision_model *m, const struct fields *f) {
    static const char *const unknown[] = {"prompt_layout", "temperature_by_questions", NULL};
    if (fields_int(f, "format_version", 0, INT32_MAX, 0) != 1)
        fields_fail(f, "format_version", "must be 1");
    setting_only(f, "format_id", "d3-code-readout-v1");
    setting_only(f, "prompt", "d3");
    setting_only(f, "pooling", "last");
    for (const char *const *key = unknown; *key; key++)
        if (fields_get(f, *key))
            fields_fail(f, *key, "is not supported");
    m->temperature = (float)fields_number(f, "temperature", FLT_MIN, FLT_MAX, 1);
    int64_t max_length = fields_int(f, "max_length", 0, INT32_MAX, 0);
    m->max_tokens = max_length && max_length < D3_TOKENS ? (uint32_t)max_length : D3_TOKENS;
    TRY(f->err->code);
    return codes_derive(m->tokenizer, f, m->codes);
}

static enum status name_d3(struct decision_model *m, const struct service *s, const char *dir,
                           struct error *err) {
    json_t *manifest;
    TRY(read_optional(dir, "MODEL_MANIFEST.json", &manifest, err));
    char *path = hub_is_path(s->root) ? realpath(dir, NULL) : NULL;
    const char *name = s->options->served_model_name;
    name = name ? name : json_string_value(json_object_get(manifest, "model_name"));
    m->identity = m->name = xstrdup(name ? name : basename(path ? path : s->root));
    free(path);
    json_decref(manifest);
    return ST_OK;
}

static enum status open_d3(struct decision_model *m, struct service *s,
                           const struct checkpoint *ckpt, struct error *err) {
    s->no_generation = "this model has a readout in place of a head, so it cannot write text: "
                       "ask it questions at /v1/systemone";
    m->bidirectional = ckpt->bidirectional;
    m->bf16_logits = ckpt->readout_is_bf16;
    for (uint32_t k = 0; k < DECISION_MOST_OPTIONS; k++)
        m->rows[k] = k;
    if (s->model->takes_pictures)
        set_picture_sizes(m, s, D3_PIXELS);
    TRY(name_d3(m, s, ckpt->dir, err));
    json_t *config;
    TRY(json_read_file(ckpt->dir, "decision_config.json", &config, err));
    err->code = ST_OK;
    enum status status = read_d3_config(m, &(struct fields){config, err, "decision_config.json: "});
    json_decref(config);
    return status;
}

static enum status open_cua(struct decision_model *m, const struct service *s, struct error *err) {
    bool sees = m->contract == &cua_screenshot_contract;
    if (sees && !s->model->takes_pictures)
        return error_set(err, ST_INVALID,
                         "the contract %s needs a vision tower, and this checkpoint has none",
                         m->contract->name);
    m->name = xstrdup(CUA_NAME);
    m->identity = sees ? CUA_IDENTITY ":multimodal" : CUA_IDENTITY ":text";
    m->max_tokens = sees ? CUA_SCREENSHOT_TOKENS : CUA_TEXT_TOKENS;
    m->from_head = true;
    m->temperature = 1;
    if (sees)
        set_picture_sizes(m, s, CUA_PIXELS);
    for (uint32_t k = 0; k < DECISION_LETTERS; k++) {
        m->codes[k][0] = (char)('A' + k);
        int32_t id = tokenizer_find(m->tokenizer, m->codes[k]);
        if (id < 0)
            return error_set(err, ST_INVALID, "tokenizer.json has no token %s", m->codes[k]);
        m->rows[k] = (uint32_t)id;
    }
    return ST_OK;
}

/* Its adapters do not name it. What tells them is where they lie, or else their base and shape. */
static bool is_cua_adapter(const char *dir, const json_t *config) {
    char *path = realpath(dir, NULL);
    bool named = path && (strcasestr(path, "cua-s1") || strcasestr(path, "cua_s1") ||
                          !strcmp(basename(path), "text") || !strcmp(basename(path), "multimodal"));
    free(path);
    return named || (request_is_word(json_object_get(config, "base_model_name_or_path"),
                                     "Qwen/Qwen3.5-4B") &&
                     json_number_value(json_object_get(config, "r")) == 16 &&
                     json_number_value(json_object_get(config, "lora_alpha")) == 32);
}

static enum status recognise_adapter(const char *dir, const struct contract **out,
                                     struct error *err) {
    json_t *config;
    TRY(json_read_file(dir, "adapter_config.json", &config, err));
    char *targets = json_dumps(json_object_get(config, "target_modules"), JSON_ENCODE_ANY);
    bool adapts_tower = targets && strstr(targets, "linear_fc");
    if (is_cua_adapter(dir, config))
        *out = adapts_tower ? &cua_screenshot_contract : &cua_text_contract;
    free(targets);
    json_decref(config);
    return ST_OK;
}

/* Upstream's other exports keep part of an adapter apart, and would answer wrongly without it. */
static enum status recognise_export(const char *dir, const struct contract **out,
                                    struct error *err) {
    json_t *export;
    TRY(read_optional(dir, "cua_s1_export.json", &export, err));
    bool merged = request_is_word(json_object_get(export, "format"), "cua-s1-text-merged/1");
    bool partial = export ? !merged : file_exists(dir, "cua_s1_language_export.json");
    json_decref(export);
    if (partial)
        return error_set(err, ST_INVALID,
                         "%s is an export of Cua-S1 that is not wholly merged: serve "
                         "Qwen/Qwen3.5-4B, with the adapter as --lora",
                         dir);
    *out = merged ? &cua_text_contract : NULL;
    return ST_OK;
}

static enum status recognise(const struct checkpoint *ckpt, enum contract_choice choice,
                             const char *lora, const struct contract **out, struct error *err) {
    bool is_qwen = strncmp(ckpt->model_type, "qwen3_5", strlen("qwen3_5")) == 0;
    *out = NULL;
    if (ckpt->has_readout && choice != CONTRACT_AUTO)
        return error_set(err, ST_INVALID, "--decision-contract must be auto for a d3 checkpoint");
    if (ckpt->has_readout)
        *out = &d3_contract;
    else if (choice == CONTRACT_CUA_TEXT || choice == CONTRACT_CUA_SCREENSHOT)
        *out = choice == CONTRACT_CUA_TEXT ? &cua_text_contract : &cua_screenshot_contract;
    else if (choice == CONTRACT_AUTO && is_qwen)
        return lora ? recognise_adapter(lora, out, err) : recognise_export(ckpt->dir, out, err);
    if (*out && !is_qwen)
        return error_set(err, ST_INVALID,
                         "the contract %s is for Qwen3.5 models, and this one is %s", (*out)->name,
                         ckpt->model_type);
    return ST_OK;
}

enum status decision_model_open(struct service *service, const struct checkpoint *ckpt,
                                const char *lora, struct error *err) {
    const struct contract *contract;
    TRY(recognise(ckpt, service->options->decision_contract, lora, &contract, err));
    if (!contract)
        return ST_OK;
    struct decision_model *m = xcalloc(1, sizeof *m);
    m->contract = contract;
    enum status status = open_tokenizer(m, service->model, ckpt->dir, err);
    if (status == ST_OK)
        status = ckpt->has_readout ? open_d3(m, service, ckpt, err) : open_cua(m, service, err);
    if (status != ST_OK) {
        decision_model_close(m);
        return status;
    }
    log_info("/v1/systemone follows the contract %s", contract->name);
    service->decision = m;
    return ST_OK;
}

void decision_model_close(struct decision_model *m) {
    if (!m)
        return;
    resplit_free(m->resplit);
    json_decref(m->picture_sizes);
    free(m->name);
    free(m);
}
