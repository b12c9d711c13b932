#include "router/api/request.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "lib/base/macros.h"
#include "router/api/long_integers.h"

static uint64_t random_bits(void) {
    uint64_t bits;
    while (getrandom(&bits, sizeof bits, 0) != sizeof bits)
        continue;
    return bits;
}

void request_name(char id[REQUEST_ID_BYTES], const char *given) {
    size_t len = 0;
    while (given[len] > ' ' && given[len] <= '~')
        len++;
    if (len > 0 && len < REQUEST_ID_BYTES && !given[len])
        memcpy(id, given, len + 1);
    else
        snprintf(id, REQUEST_ID_BYTES, "%016" PRIx64 "%016" PRIx64, random_bits(), random_bits());
}

void request_init(struct request *r, const struct service *service, const char *id,
                  uint32_t max_model_len) {
    *r = (struct request){
        .service = service,
        .max_model_len = max_model_len,
        .n_choices = 1,
        .settings = PB__SUBMIT__INIT,
        .sampling = PB__SAMPLING__INIT,
        .answer.detokenizer.tokenizer = service->model->tokenizer,
    };
    request_name(r->id, id);
    r->settings.trace_id = r->id;
    r->settings.sampling = &r->sampling;
    r->sampling.seed = random_bits();
    r->call_name = random_bits();
}

void request_free(struct request *r) {
    request_free_branches(r);
    if (r->state)
        r->free_state(r->state);
    json_decref(r->json);
    json_decref(r->tools);
    buf_free(&r->grammar);
    free((void *)r->input.tokens);
    for (uint32_t i = 0; i < r->n_images; i++)
        free((void *)r->images[i].data);
    free(r->images);
    free(r->limits);
    downloads_free(&r->downloads);
    prompt_free(&r->prompt);
    free(r->given.data);
    free(r->given.first_rows);
    free(r->contents);
    free(r->settings.marks);
    free(r->settings.stop_tokens);
    free(r->sampling.bias_tokens);
    free(r->sampling.bias_values);
    answer_free(&r->answer);
}

const struct chat_format *request_format(const struct request *r) {
    return prompt_builder_format(r->service->builder);
}

struct json_limits request_json_limits(const struct request *r) {
    const struct router_options *options = r->service->options;
    return (struct json_limits){options->max_json_depth, options->max_json_values};
}

enum status request_read_json(struct request *r, const char *body, size_t len, struct fields *f,
                              struct error *err) {
    TRY(long_integers_parse("the request body", body, len, request_json_limits(r),
                            LONG_INTEGERS_ROUNDED, &r->json, err));
    *f = (struct fields){.object = r->json, .err = err};
    const char *model = fields_string(f, "model", "");
    if (*model && strcmp(model, r->service->name) != 0)
        return error_set(err, ST_NOT_FOUND, "model '%.100s' is not served here; '%s' is", model,
                         r->service->name);
    return err->code;
}

enum status request_plan(struct request *r, uint32_t max_tokens, struct error *err) {
    r->downloads.awaited = r->downloads.count > r->downloads.n_taken;
    if (r->downloads.awaited)
        return error_set(err, ST_INTERNAL, "pictures have not been fetched");
    r->input.images = r->images;
    r->input.limits = r->limits;
    r->input.n_images = r->n_images;
    r->input.max_tokens = max_tokens;
    r->input.max_image_pixels = (uint64_t)r->service->options->max_image_pixels;
    return prompt_plan(r->service->builder, &r->input, &r->prompt, err);
}

uint32_t request_next_position(const struct request *r) {
    const struct prompt *prompt = &r->prompt;
    uint32_t next = prompt->positions ? 0 : prompt->n_tokens;
    for (size_t i = 0; prompt->positions && i < (size_t)3 * prompt->n_tokens; i++)
        next = MAX(next, prompt->positions[i] + 1);
    return next;
}

bool request_is_models_own_stop(const struct request *r, uint32_t token) {
    const struct prompt_model *model = r->service->model;
    for (uint32_t i = 0; i < model->n_stop_tokens; i++)
        if (model->stop_tokens[i] == token)
            return true;
    return false;
}

enum status request_fit_answer(struct request *r, struct error *err) {
    if (r->prompt.n_tokens == 0)
        return error_set(err, ST_INVALID, "the prompt is empty");
    Pb__Submit *settings = &r->settings;
    /* Positions must stay within the context too. */
    uint32_t used = MAX(r->prompt.n_tokens, MIN(request_next_position(r), r->max_model_len - 1));
    uint32_t room = r->max_model_len - used;
    if (r->max_tokens_field && settings->max_tokens > room)
        return error_set(err, ST_INVALID,
                         "%s is %u, but the model's maximum context length is %u tokens and the "
                         "prompt takes %u, which leaves %u",
                         r->max_tokens_field, settings->max_tokens, r->max_model_len, used, room);
    settings->max_tokens = settings->max_tokens ? MIN(settings->max_tokens, room) : room;
    if (settings->min_tokens > settings->max_tokens)
        return error_set(err, ST_INVALID,
                         "min_tokens is %u, but at most %u tokens may be generated",
                         settings->min_tokens, settings->max_tokens);
    r->answer.min_tokens = settings->min_tokens;
    r->answer.max_tokens = settings->max_tokens;
    r->answer.top_logprobs = settings->top_logprobs;
    r->answer.detokenizer.mid_text =
        r->input.kind != PROMPT_CHAT || r->input.chat.continue_final_message;
    return request_refuse_reasoning_budget(r, err);
}

enum status request_plan_generation(struct request *r, struct error *err) {
    TRY(request_plan(r, r->max_model_len - 1, err));
    return request_fit_answer(r, err);
}
