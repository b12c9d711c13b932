#include "router/output/answer.h"

#include <stdlib.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

struct answer answer_copy(const struct answer *a) {
    struct answer copy = *a;
    copy.stops = (struct stops){0};
    for (size_t i = 0; i < a->stops.count; i++)
        stops_add(&copy.stops, a->stops.items[i].text, a->stops.items[i].len);
    return copy;
}

const struct pick *answer_picks(const struct answer *a, uint32_t i) {
    return a->picks + (size_t)i * (1 + a->top_logprobs);
}

static void record(struct answer *a, const Pb__Output *output) {
    size_t stride = 1 + a->top_logprobs;
    a->picks = xgrow(a->picks, &a->picks_capacity, (a->n_new + 1) * stride, sizeof *a->picks);
    struct pick *picks = a->picks + a->n_new++ * stride;
    a->last_token = (int32_t)output->token;
    a->n_tokens++;
    picks[0] = (struct pick){a->last_token, output->logprob};
    for (uint32_t i = 0; i < a->top_logprobs; i++) {
        bool given = i < MIN(output->n_top_tokens, output->n_top_logprobs);
        picks[1 + i] = given
                           ? (struct pick){(int32_t)output->top_tokens[i], output->top_logprobs[i]}
                           : (struct pick){-1, 0};
    }
}

/* Reads the text from `at` on, and cuts it at the first stop string that counts. */
static void find_stop_string(struct answer *a, size_t at) {
    while (at < a->text.len) {
        size_t used;
        const struct stop *stop = stops_read(&a->stops, a->text.data + at, a->text.len - at, &used);
        at += used;
        if (stop && a->n_tokens > a->min_tokens) {
            a->text.len = a->include_stop ? at : at - stop->len;
            a->stop_string = stop;
            a->finish = FINISH_STOP;
        }
    }
}

void answer_push(struct answer *a, const Pb__Output *output) {
    record(a, output);
    bool stop_token = output->finish == PB__FINISH__FINISH_STOP;
    if (stop_token)
        a->finish = FINISH_STOP;
    else if (output->finish == PB__FINISH__FINISH_LENGTH || a->n_tokens == a->max_tokens)
        a->finish = FINISH_LENGTH;

    size_t old_len = a->text.len;
    if (!stop_token || a->include_stop)
        detokenizer_push(&a->detokenizer, a->last_token, &a->text);
    if (a->finish)
        detokenizer_finish(&a->detokenizer, &a->text);
    find_stop_string(a, old_len);
    a->n_ready = a->text.len - (a->finish || a->include_stop ? 0 : stops_in_doubt(&a->stops));
}

void answer_close(struct answer *a) {
    if (a->finish)
        return;
    a->finish = FINISH_LENGTH;
    detokenizer_finish(&a->detokenizer, &a->text);
    a->n_ready = a->text.len;
}

void answer_sent(struct answer *a) {
    buf_drop(&a->text, a->n_ready);
    a->n_ready = 0;
    a->n_new = 0;
}

void answer_free(struct answer *a) {
    stops_free(&a->stops);
    buf_free(&a->text);
    free(a->picks);
}
