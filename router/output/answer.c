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

void answer_begin_message(struct answer *a, struct message_rules rules) {
    const char *end = rules.format->markers[MARKER_REASONING_END].spelling;
    a->message = message_begin(rules);
    a->stops_skip_reasoning = end && a->stops.count > 0 && !stops_mention(&a->stops, end);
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

/* Moves the text before `end` to the message, with the markers in their places. */
static void move_text(struct answer *a, size_t end) {
    size_t at = 0, n_fed = 0;
    const char *text = a->text.data ? a->text.data : "";
    for (; n_fed < a->n_markers && a->markers[n_fed].end <= end; n_fed++) {
        message_push_text(&a->message, text + at, a->markers[n_fed].begin - at);
        message_push_marker(&a->message, a->markers[n_fed].marker);
        at = a->markers[n_fed].end;
    }
    if (!a->finish && n_fed < a->n_markers)
        end = MIN(end, a->markers[n_fed].begin);
    message_push_text(&a->message, text + at, end - at);
    buf_drop(&a->text, end);
    a->n_markers -= n_fed;
    for (size_t i = 0; (n_fed || end) && i < a->n_markers; i++) {
        struct marker_at next = a->markers[n_fed + i];
        a->markers[i] = (struct marker_at){next.marker, next.begin - end, next.end - end};
    }
}

/* Takes reasoning past the stop strings, which are meant for the answer. Returns where their search
 * goes on, which was at `unread`. */
static size_t pass_reasoning(struct answer *a, size_t unread) {
    size_t len = a->text.len;
    while (a->text.len > 0 && message_precedes_answer(&a->message, a->text.data[0]))
        move_text(a, a->n_markers && a->markers[0].begin == 0 ? a->markers[0].end : 1);
    if (a->text.len == len)
        return unread;
    stops_restart(&a->stops);
    return 0;
}

static void feed_message(struct answer *a) {
    move_text(a, a->n_ready);
    a->n_ready = 0;
    if (a->message.done) {
        a->finish = FINISH_STOP;
        a->stop_string = NULL;
    }
    if (a->finish)
        message_finish(&a->message, a->finish == FINISH_STOP && !a->stop_string);
}

static void append_token(struct answer *a) {
    const struct chat_format *format = a->message.rules.format;
    enum marker marker = format ? chat_format_marker(format, a->last_token) : MARKER_NONE;
    if (marker != MARKER_NONE)
        detokenizer_finish(&a->detokenizer, &a->text);
    size_t begin = a->text.len;
    if (!a->by_stop_token || a->include_stop)
        detokenizer_push(&a->detokenizer, a->last_token, &a->text);
    if (marker == MARKER_NONE)
        return;
    a->markers = xgrow(a->markers, &a->markers_capacity, a->n_markers + 1, sizeof *a->markers);
    a->markers[a->n_markers++] = (struct marker_at){marker, begin, a->text.len};
}

void answer_push(struct answer *a, const Pb__Output *output) {
    record(a, output);
    a->by_stop_token = output->finish == PB__FINISH__FINISH_STOP;
    if (a->by_stop_token)
        a->finish = FINISH_STOP;
    else if (output->finish == PB__FINISH__FINISH_LENGTH || a->n_tokens == a->max_tokens)
        a->finish = FINISH_LENGTH;

    size_t old_len = a->text.len;
    append_token(a);
    if (a->finish)
        detokenizer_finish(&a->detokenizer, &a->text);
    a->n_bytes += a->text.len - old_len;
    a->n_reasoning_tokens += a->message.place == IN_REASONING;
    find_stop_string(a, a->stops_skip_reasoning ? pass_reasoning(a, old_len) : old_len);
    a->n_ready = a->text.len - (a->finish || a->include_stop ? 0 : stops_in_doubt(&a->stops));
    if (a->message.rules.format)
        feed_message(a);
}

void answer_close(struct answer *a) {
    if (a->finish)
        return;
    a->finish = FINISH_LENGTH;
    detokenizer_finish(&a->detokenizer, &a->text);
    a->n_ready = a->text.len;
    if (a->message.rules.format)
        feed_message(a);
}

void answer_sent(struct answer *a) {
    buf_drop(&a->text, a->n_ready);
    a->n_ready = 0;
    a->n_new = 0;
    message_sent(&a->message);
}

void answer_free(struct answer *a) {
    stops_free(&a->stops);
    buf_free(&a->text);
    message_free(&a->message);
    free(a->markers);
    free(a->picks);
}
