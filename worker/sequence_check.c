#include "worker/sequence.h"

#include <float.h>

static enum status check_range(const char *field, double value, double min, double max,
                               struct error *err) {
    if (value >= min && value <= max)
        return ST_OK;
    return error_set(err, ST_INVALID, "%s is %.10g and must be from %.10g to %.10g", field, value,
                     min, max);
}

static enum status check_ids(const char *field, const uint32_t *ids, size_t n, uint32_t vocab_size,
                             struct error *err) {
    for (size_t i = 0; i < n; i++)
        if (ids[i] >= vocab_size)
            return error_set(err, ST_INVALID, "%s[%zu] is %u, outside the vocabulary of %u", field,
                             i, ids[i], vocab_size);
    return ST_OK;
}

static enum status check_biases(const Pb__Sampling *s, uint32_t vocab_size, struct error *err) {
    TRY(check_range("the number of bias_tokens", (double)s->n_bias_tokens, 0, MAX_LOGIT_BIASES,
                    err));
    if (s->n_bias_values != s->n_bias_tokens)
        return error_set(err, ST_INVALID, "%zu bias_tokens have %zu bias_values", s->n_bias_tokens,
                         s->n_bias_values);
    for (size_t i = 0; i < s->n_bias_tokens; i++) {
        TRY(check_range("one of bias_values", s->bias_values[i], -FLT_MAX, FLT_MAX, err));
        for (size_t j = 0; j < i; j++)
            if (s->bias_tokens[j] == s->bias_tokens[i])
                return error_set(err, ST_INVALID, "bias_tokens has %u twice", s->bias_tokens[i]);
    }
    return check_ids("bias_tokens", s->bias_tokens, s->n_bias_tokens, vocab_size, err);
}

static enum status check_sampling(const Pb__Sampling *s, uint32_t vocab_size, struct error *err) {
    TRY(check_range("temperature", s->temperature, 0, FLT_MAX, err));
    TRY(check_range("top_p", s->top_p, FLT_TRUE_MIN, 1, err));
    TRY(check_range("min_p", s->min_p, 0, 1, err));
    TRY(check_range("repetition_penalty", s->repetition_penalty, FLT_TRUE_MIN, FLT_MAX, err));
    TRY(check_range("presence_penalty", s->presence_penalty, -2, 2, err));
    TRY(check_range("frequency_penalty", s->frequency_penalty, -2, 2, err));
    return check_biases(s, vocab_size, err);
}

static enum status check_positions(const Pb__Submit *submit, uint32_t limit, struct error *err) {
    if (submit->n_positions && submit->n_positions != (size_t)POSITION_PLANES * submit->prompt_len)
        return error_set(err, ST_INVALID, "%zu positions are not three for each of %u tokens",
                         submit->n_positions, submit->prompt_len);
    for (size_t i = 0; i < submit->n_positions; i++)
        TRY(check_range("one of positions", submit->positions[i], 0, limit - 1, err));
    return ST_OK;
}

static enum status check_readout(const Pb__Submit *submit, const struct runner_info *model,
                                 struct error *err) {
    const Pb__Readout *readout = submit->readout;
    double n_tokens = (double)submit->n_tokens;
    TRY(check_range("the number of tokens", n_tokens, 1, model->max_model_len, err));
    TRY(check_range("prompt_len", submit->prompt_len, n_tokens, n_tokens, err));
    TRY(check_range("max_tokens", submit->max_tokens, 0, 0, err));
    TRY(check_range("the length of grammar", (double)submit->grammar.len, 0, 0, err));
    TRY(check_range("the number of readout.rows", (double)readout->n_rows, 1, MAX_READOUT_ROWS,
                    err));
    if (readout->from_head ? model->readout_rows : !model->readout_rows)
        return error_set(err, ST_INVALID, "readout.from_head is %s, but the model has no %s",
                         readout->from_head ? "true" : "false",
                         readout->from_head ? "head" : "readout of its own");
    uint32_t rows = readout->from_head ? model->vocab_size : model->readout_rows;
    for (size_t i = 0; i < readout->n_rows; i++)
        TRY(check_range("one of readout.rows", readout->rows[i], 0, rows - 1, err));
    return ST_OK;
}

static enum status check_generation(const Pb__Submit *submit, const struct runner_info *model,
                                    struct error *err) {
    double n_tokens = (double)submit->n_tokens;
    if (model->readout_rows || model->bidirectional)
        return error_set(err, ST_INVALID, "the model makes decisions, and cannot generate text");
    TRY(check_range("the number of tokens", n_tokens, 1, model->max_model_len - 1, err));
    TRY(check_range("prompt_len", submit->prompt_len, 1, n_tokens, err));
    TRY(check_range("max_tokens", submit->max_tokens, n_tokens - submit->prompt_len + 1, UINT32_MAX,
                    err));
    TRY(check_range("top_logprobs", submit->top_logprobs, 0,
                    submit->logprobs ? MIN(MAX_TOP_LOGPROBS, model->vocab_size) : 0, err));
    TRY(check_range("the number of stop_tokens", (double)submit->n_stop_tokens, 0, MAX_STOP_TOKENS,
                    err));
    TRY(check_ids("stop_tokens", submit->stop_tokens, submit->n_stop_tokens, model->vocab_size,
                  err));
    return check_sampling(submit->sampling, model->vocab_size, err);
}

enum status seq_check(const Pb__Submit *submit, const struct runner_info *model,
                      struct error *err) {
    TRY(submit->readout ? check_readout(submit, model, err) : check_generation(submit, model, err));
    if ((bool)submit->bidirectional != model->bidirectional)
        return error_set(err, ST_INVALID, "bidirectional is %s, but the model's attention is %s",
                         submit->bidirectional ? "true" : "false",
                         model->bidirectional ? "bidirectional" : "causal");
    TRY(check_ids("tokens", submit->tokens, submit->n_tokens, model->vocab_size, err));
    TRY(check_range("the length of cache_salt", (double)submit->cache_salt.len, 0, MAX_SALT_BYTES,
                    err));
    for (size_t i = 0; i < submit->n_marks; i++)
        TRY(check_range("one of marks", submit->marks[i], i ? submit->marks[i - 1] + 1 : 1,
                        submit->prompt_len, err));
    TRY(check_positions(submit, model->max_positions, err));
    return spans_check(submit, err);
}
