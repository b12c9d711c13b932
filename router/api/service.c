#include "router/api/service.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"
#include "router/api/decision/model.h"

/* Takes vLLM's spellings, {"image": 4} and the older image=4. Other media are refused anyway. */
static enum status read_image_limit(const char *text, uint32_t *limit, struct error *err) {
    char *json = strncmp(text, "image=", 6) == 0
                     ? xasprintf("{\"image\": %.*s}", (int)strcspn(text + 6, ","), text + 6)
                     : xstrdup(text);
    json_t *object = json_loads(json, 0, NULL);
    struct fields f = {.object = object, .err = err, .path = "--limit-mm-per-prompt: "};
    *limit = (uint32_t)fields_int(&f, "image", 0, 65536, 256);
    if (!json_is_object(object))
        error_set(err, ST_INVALID, "--limit-mm-per-prompt must be like {\"image\": 4}, not %s",
                  text);
    json_decref(object);
    free(json);
    return err->code;
}

static void pack_vocabulary(struct service *service) {
    struct answer_frame frame = chat_format_frame(service->builder);
    struct buf tokens = {0};
    constraint_vocabulary(service->model->tokenizer, service->model->vocab_size, &frame, &tokens);
    pb__vocabulary__init(&service->vocabulary);
    service->vocabulary.tokens = (ProtobufCBinaryData){tokens.len, (uint8_t *)tokens.data};
}

enum status service_open(struct service *service, struct service_files *files,
                         const struct common_options *common, const struct router_options *o,
                         struct error *err) {
    if (!common->model)
        return error_set(err, ST_INVALID, "name a MODEL (see --help)");
    TRY(read_image_limit(o->limit_mm_per_prompt, &service->max_images, err));
    TRY(checkpoint_open(&files->checkpoint, common->model, common->revision, err));
    TRY(checkpoint_note_adapter(&files->checkpoint, common->lora, err));
    struct prompt_options prompt = {o->chat_template, o->default_chat_template_kwargs,
                                    o->mm_processor_kwargs};
    if (!(files->builder = prompt_builder_open(&files->checkpoint, &prompt, err)))
        return err->code;
    service->options = o;
    service->builder = files->builder;
    service->model = prompt_builder_model(files->builder);
    pack_vocabulary(service);
    service->fingerprint = files->checkpoint.fingerprint;
    service->prefix_caching = common->enable_prefix_caching;
    service->root = common->model;
    service->name = o->served_model_name ? o->served_model_name : common->model;
    return decision_model_open(service, &files->checkpoint, common->lora, err);
}

void service_close(struct service *service, struct service_files *files) {
    free(service->vocabulary.tokens.data);
    decision_model_close(service->decision);
    prompt_builder_close(files->builder);
    if (files->checkpoint.dir)
        checkpoint_close(&files->checkpoint);
}
