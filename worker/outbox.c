#include "worker/outbox.h"

#include <stdio.h>
#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/compute/limits.h"

/* Keeps a Step far below the size limit of its lane. */
enum { OUTPUTS_PER_MESSAGE = 8192 };

struct letter {
    struct link *link; /* NULL once it is sent */
    Pb__Output output;
    Pb__Key key;
    uint32_t top_tokens[MAX_TOP_LOGPROBS];
    float top_logprobs[MAX_TOP_LOGPROBS];
    float logits[MAX_READOUT_ROWS];
    char reason[sizeof((struct error){0}).text];
};

struct outbox {
    struct letter *letters;
    size_t count, capacity;
    Pb__Output *outputs[OUTPUTS_PER_MESSAGE];
};

struct outbox *outbox_new(size_t expected) {
    struct outbox *box = xcalloc(1, sizeof *box);
    box->letters = xgrow(NULL, &box->capacity, expected, sizeof *box->letters);
    return box;
}

void outbox_free(struct outbox *box) {
    free(box->letters);
    free(box);
}

void outbox_add(struct outbox *box, struct link *link, const Pb__Output *output) {
    box->letters = xgrow(box->letters, &box->capacity, box->count + 1, sizeof *box->letters);
    struct letter *letter = &box->letters[box->count++];
    letter->link = link;
    letter->output = *output;
    letter->key = *output->key;
    for (size_t i = 0; i < output->n_top_tokens; i++) {
        letter->top_tokens[i] = output->top_tokens[i];
        letter->top_logprobs[i] = output->top_logprobs[i];
    }
    for (size_t i = 0; i < output->n_logits; i++)
        letter->logits[i] = output->logits[i];
    snprintf(letter->reason, sizeof letter->reason, "%s", output->reason);
}

/* Letters move when the box grows, so they point into themselves only now. */
static Pb__Output *seal(struct letter *letter) {
    letter->link = NULL;
    letter->output.key = &letter->key;
    letter->output.top_tokens = letter->top_tokens;
    letter->output.top_logprobs = letter->top_logprobs;
    letter->output.logits = letter->logits;
    letter->output.reason = letter->reason;
    return &letter->output;
}

static void send_from(struct outbox *box, size_t first, const Pb__Load *load) {
    struct link *link = box->letters[first].link;
    Pb__Step step = PB__STEP__INIT;
    step.outputs = box->outputs;
    step.load = (Pb__Load *)load;
    for (size_t i = first; i < box->count && step.n_outputs < OUTPUTS_PER_MESSAGE; i++)
        if (box->letters[i].link == link)
            step.outputs[step.n_outputs++] = seal(&box->letters[i]);
    struct error err;
    link_send(link, LINK_MESSAGE_OF(STEP, step, &step), &err);
}

bool outbox_flush(struct outbox *box, const Pb__Load *load) {
    bool any = box->count > 0;
    for (size_t i = 0; i < box->count; i++)
        if (box->letters[i].link)
            send_from(box, i, load);
    box->count = 0;
    return any;
}
