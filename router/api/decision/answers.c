/* From logits to an answer, with upstream's operations in upstream's order, so that the same
 * probabilities give the same bits. */
#include <math.h>

#include "lib/base/dtype.h"
#include "router/api/decision/decision.h"
#include "router/output/json_out.h"

/* Python's sum() has been Neumaier's since 3.12. */
static double sum(const double *terms, uint32_t count) {
    double total = 0, lost = 0;
    for (uint32_t i = 0; i < count; i++) {
        double x = terms[i], next = total + x;
        lost += fabs(total) >= fabs(x) ? (total - next) + x : (x - next) + total;
        total = next;
    }
    return total + lost;
}

static double confidence(const double *p, uint32_t count) {
    if (count == 1)
        return 1;
    double terms[DECISION_MOST_OPTIONS];
    for (uint32_t k = 0; k < count; k++)
        terms[k] = p[k] > 0 ? p[k] * log(p[k]) : 0;
    return fmax(0, fmin(1, 1 + sum(terms, count) / log(count)));
}

static double score(const double *p, uint32_t count) {
    double terms[DECISION_MOST_OPTIONS];
    for (uint32_t k = 0; k < count; k++)
        terms[k] = k * p[k];
    return sum(terms, count);
}

static const char *next_key(const char *key) {
    return key + strlen(key) + 1;
}

static const char *likeliest_key(const struct question *q, const double *p) {
    const char *key = q->keys.data, *best_key = key;
    for (uint32_t k = 0, best = 0; k < q->n_options; k++, key = next_key(key)) {
        if (p[k] > p[best]) {
            best = k;
            best_key = key;
        }
    }
    return best_key;
}

static void write_distribution(struct question *q, const double *p) {
    buf_puts(&q->entry, ",\"probabilities\":{");
    const char *key = q->keys.data;
    for (uint32_t k = 0; k < q->n_options; k++, key = next_key(key)) {
        buf_printf(&q->entry, "%s%s:", k ? "," : "", key);
        pyjson_write_number(&q->entry, p[k]);
    }
    buf_puts(&q->entry, "},\"confidence\":");
    pyjson_write_number(&q->entry, confidence(p, q->n_options));
}

void answer_with_probabilities(struct question *q, const float *probabilities, bool renormalize) {
    double p[DECISION_MOST_OPTIONS] = {0};
    for (uint32_t k = 0; k < q->n_options; k++)
        p[k] = probabilities[k];
    double total = renormalize ? sum(p, q->n_options) : 1;
    for (uint32_t k = 0; k < q->n_options; k++)
        p[k] /= total;

    const char *type = question_types[q->type];
    buf_printf(&q->entry, "{\"type\":\"%s\",\"%s\":", type, type);
    if (q->type == QUESTION_CHOICE)
        buf_puts(&q->entry, likeliest_key(q, p));
    else
        pyjson_write_number(&q->entry, q->type == QUESTION_NOUL ? p[1] : score(p, q->n_options));
    if (q->type != QUESTION_NOUL)
        write_distribution(q, p);
    if (q->type == QUESTION_SCORE)
        buf_printf(&q->entry, ",\"legend\":%s", q->legend.data);
    buf_putc(&q->entry, '}');
}

bool answer_with_logits(struct question *q, const struct decision_model *m, const float *logits) {
    float p[DECISION_MOST_OPTIONS], top = -INFINITY, total = 0;
    for (uint32_t k = 0; k < q->n_options; k++) {
        p[k] = (m->bf16_logits ? bf16_to_f32(f32_to_bf16(logits[k])) : logits[k]) / m->temperature;
        top = fmaxf(top, p[k]);
    }
    for (uint32_t k = 0; k < q->n_options; k++) {
        p[k] = expf(p[k] - top);
        total += p[k];
    }
    if (!isfinite(total))
        return false;
    for (uint32_t k = 0; k < q->n_options; k++)
        p[k] /= total;
    answer_with_probabilities(q, p, m->contract->renormalizes);
    return true;
}

void answer_with_error(struct question *q, const char *error, const char *message) {
    buf_printf(&q->entry, "{\"type\":\"%s\",\"error\":\"%s\",\"message\":", question_types[q->type],
               error);
    json_out_string(&q->entry, message);
    buf_putc(&q->entry, '}');
}
