/* Cua-S1's two contracts, for an accessibility tree and for a screenshot. They share a prompt, and
 * each has its own checks, in upstream's order and words. */
#include "lib/base/macros.h"
#include "router/api/decision/decision.h"

#define OPENING                                                                                    \
    "<|im_start|>system\nYou are a one-pass computer-use decision model. You are shown the "       \
    "current state of a screen and a fixed, closed list of candidate (element, action) options, "  \
    "each given a single letter. Choose exactly one option: the single best next action to take. " \
    "Answer with ONLY that option's letter -- no words, no punctuation, no explanation."           \
    "<|im_end|>\n<|im_start|>"

enum {
    TEXT_BODY_MIB = 4,
    TEXT_QUESTIONS = 64,
    SCREENSHOT_BODY_MIB = 8,
    SCREENSHOT_QUESTIONS = 8,
    LONGEST_NAME = 256,
    LONGEST_TEXT = 16384,
    MOST_IMAGE_BYTES = 4 << 20,
    LONGEST_SIDE = 2048,
    MOST_PIXELS = 1 << 20,
};

static enum status read_body(struct decision *d, struct span text, size_t most_mib) {
    if (text.len > most_mib << 20)
        return error_set(d->err, ST_TOO_LARGE, "request body exceeds %zu MiB", most_mib);
    d->malformed = true;
    if (decision_parse(d, text, true) != ST_OK)
        return error_prefix(d->err, "request body is not valid JSON");
    if (pyjson_kind(pyjson_root(d->document)) != PYJSON_OBJECT)
        return decision_refuse(d, "request body must be a JSON object");
    d->malformed = false;
    return ST_OK;
}

static bool has_members(const struct value *v, size_t most) {
    return pyjson_kind(v) == PYJSON_OBJECT && pyjson_count(v) >= 1 && pyjson_count(v) <= most;
}

static bool says(const struct value *object, const char *key, const char *word) {
    return span_is(pyjson_string(pyjson_get(object, key)), word);
}

static struct span span_of_buf(const struct buf *b) {
    return b->len ? (struct span){.text = b->data, .len = b->len} : span_of("");
}

/* Null is no text. */
static void show(struct buf *out, const struct value *v) {
    if (pyjson_kind(v) != PYJSON_NONE)
        pyjson_show(out, v, PYJSON_SPACED);
}

static void show_label(struct buf *out, const struct value *criteria, size_t index) {
    struct span key = pyjson_key(criteria, index);
    if (pyjson_kind(pyjson_item(criteria, index)) == PYJSON_NONE)
        buf_append(out, key.text, key.len);
    show(out, pyjson_item(criteria, index));
}

static void quote_label(struct buf *out, const struct value *criteria, size_t index) {
    struct buf label = {0};
    show_label(&label, criteria, index);
    pyjson_write_string(out, span_of_buf(&label), PYJSON_COMPACT);
    buf_free(&label);
}

/* The rest of a checked question's prompt. `state` is NULL for a screenshot. */
static void write_tail(struct decision *d, struct question *q, const struct value *question,
                       const struct value *state) {
    const struct value *goal = pyjson_get(question, "instructions");
    const struct value *criteria = pyjson_get(question, "criteria");
    buf_puts(&q->tail, state ? "user\n" : "");
    if (pyjson_kind(goal) == PYJSON_STRING ? pyjson_is_true(goal)
                                           : pyjson_kind(goal) != PYJSON_NONE) {
        buf_puts(&q->tail, "Goal: ");
        show(&q->tail, goal);
        buf_puts(&q->tail, "\n\n");
    }
    buf_puts(&q->tail, "App: Cua Driver\nTask family: closed-candidate decision\n\n");
    buf_puts(&q->tail, state ? "Accessibility tree:\n" : "The current screenshot is attached.");
    show(&q->tail, state);
    buf_puts(&q->tail, "\n\nOptions:\n");
    for (size_t i = 0; i < pyjson_count(criteria); i++) {
        question_add_option(q, pyjson_key(criteria, i));
        buf_printf(&q->tail, "%s. Decision ", d->model->codes[i]);
        quote_label(&q->tail, criteria, i);
        buf_puts(&q->tail, " -> select\n");
    }
    buf_puts(&q->tail,
             "\nAnswer with a single letter.<|im_end|>\n<|im_start|>assistant\n<think>\n");
}

/* Stops at the first question that is too long, whose index is left in *at. */
static enum status ask_all(struct decision *d, const struct value *questions,
                           const struct value *state, size_t *at, struct prompt_length *length) {
    buf_puts(&d->head, state ? OPENING : OPENING "user\n" DECISION_PICTURE);
    TRY(questions_open(d, questions));
    TRY(questions_begin(d));
    for (*at = 0; *at < d->n_questions; ++*at) {
        write_tail(d, &d->questions[*at], pyjson_item(questions, *at), state);
        TRY(question_ask(d, &d->questions[*at], length));
        if (!length->fits)
            break;
    }
    return ST_OK;
}

/* ---- The text contract ---- */

static enum status refuse_scalar(struct decision *d) {
    return decision_refuse(d, " must be a string, an object or an array");
}

static void name_question(struct decision *d, struct span id) {
    buf_puts(&d->why, "question ");
    pyjson_write_string(&d->why, id, PYJSON_COMPACT);
}

/* For a question that d->why names. */
static enum status check_text_question(struct decision *d, const struct value *v) {
    if (pyjson_kind(v) != PYJSON_OBJECT)
        return decision_refuse(d, " must be an object");
    if (says(v, "type", "score") || says(v, "type", "noul"))
        return decision_refuse(d, ": type '%s' is not supported",
                               says(v, "type", "noul") ? "noul" : "score");
    if (!says(v, "type", "choice")) {
        buf_puts(&d->why, ": unknown type ");
        pyjson_write(&d->why, pyjson_get(v, "type"), PYJSON_COMPACT);
        return ST_INVALID;
    }
    if (!pyjson_get(v, "instructions"))
        return decision_refuse(d, ": 'instructions' is required");
    if (pyjson_kind(pyjson_get(v, "instructions")) == PYJSON_SCALAR)
        return refuse_scalar(d);
    const struct value *criteria = pyjson_get(v, "criteria");
    if (!has_members(criteria, DECISION_LETTERS))
        return decision_refuse(d, ": 'criteria' must be an object with 1 to 26 options");
    for (size_t i = 0; i < pyjson_count(criteria); i++) {
        if (pyjson_kind(pyjson_item(criteria, i)) == PYJSON_SCALAR) {
            buf_puts(&d->why, ": ");
            pyjson_write_string(&d->why, pyjson_key(criteria, i), PYJSON_COMPACT);
            return refuse_scalar(d);
        }
    }
    return ST_OK;
}

static enum status check_text_request(struct decision *d, const struct value *body) {
    const struct value *state = pyjson_get(body, "state"),
                       *questions = pyjson_get(body, "questions");
    if (!says(body, "model", d->model->name))
        return decision_refuse(d, "'model' must be '%s'", d->model->name);
    if (pyjson_kind(state) == PYJSON_NONE || pyjson_kind(state) == PYJSON_SCALAR) {
        buf_puts(&d->why, "'state'");
        return refuse_scalar(d);
    }
    if (!pyjson_is_true(state))
        return decision_refuse(d, "'state' must not be empty");
    if (!has_members(questions, SIZE_MAX))
        return decision_refuse(d, "'questions' must be a non-empty object");
    if (pyjson_count(questions) > TEXT_QUESTIONS)
        return error_set(d->err, ST_TOO_LARGE, "more than %d questions", TEXT_QUESTIONS);
    for (size_t i = 0; i < pyjson_count(questions); i++) {
        name_question(d, pyjson_key(questions, i));
        TRY(check_text_question(d, pyjson_item(questions, i)));
        buf_free(&d->why);
    }
    return ST_OK;
}

static enum status read_text(struct decision *d, struct span text) {
    TRY(read_body(d, text, TEXT_BODY_MIB));
    const struct value *body = pyjson_root(d->document), *questions = pyjson_get(body, "questions");
    TRY(check_text_request(d, body));
    size_t at;
    struct prompt_length length = {0};
    TRY(ask_all(d, questions, pyjson_get(body, "state"), &at, &length));
    if (length.fits)
        return ST_OK;
    name_question(d, pyjson_key(questions, at));
    decision_refuse(d, ": %s prompt tokens, over %u", length.words,
                    questions_limit(d->model, d->request->max_model_len));
    return ST_TOO_LARGE;
}

const struct contract cua_text_contract = {
    .name = "cua-s1-text", .read = read_text, .reads_state = true, .failure = "inference failed"};

/* ---- The screenshot contract ---- */

static size_t count_characters(struct span s) {
    size_t count = 0;
    for (size_t at = 0; at < s.len; count++)
        span_next(s, &at);
    return count;
}

static bool is_name(struct span s) {
    return s.len > 0 && count_characters(s) <= LONGEST_NAME;
}

static enum status check_words(struct decision *d, const struct value *v, struct span shown,
                               const char *field) {
    static const char *const controls[] = {"<|image_pad|>", "<|video_pad|>", "<|vision_start|>",
                                           "<|vision_end|>"};
    if (pyjson_kind(v) == PYJSON_SCALAR)
        return decision_refuse(d, "%s must be a string, object or array", field);
    if (count_characters(shown) > LONGEST_TEXT)
        return decision_refuse(d, "%s exceeds %d characters", field, LONGEST_TEXT);
    for (size_t i = 0; i < COUNT_OF(controls); i++)
        if (span_find(shown, 0, span_of(controls[i])) != SIZE_MAX)
            return decision_refuse(d, "%s contains an unsupported media control token", field);
    return ST_OK;
}

static enum status check_question_text(struct decision *d, const struct value *goal,
                                       const struct value *criteria, struct buf *scratch) {
    size_t characters = 0;
    for (size_t i = 0; i < pyjson_count(criteria); i++) {
        if (!is_name(pyjson_key(criteria, i)))
            return decision_refuse(d, "option keys must contain 1 to 256 characters");
        show_label(scratch, criteria, i);
        TRY(check_words(d, pyjson_item(criteria, i), span_of_buf(scratch), "criteria"));
        scratch->len = 0;
        quote_label(scratch, criteria, i);
        characters += count_characters(span_of_buf(scratch)) - strlen("\"\"");
        scratch->len = 0;
    }
    show(scratch, goal);
    TRY(check_words(d, goal, span_of_buf(scratch), "instructions"));
    if (characters + count_characters(span_of_buf(scratch)) > LONGEST_TEXT)
        return decision_refuse(d, "combined question text exceeds %d characters", LONGEST_TEXT);
    return ST_OK;
}

static enum status check_screenshot_question(struct decision *d, struct span id,
                                             const struct value *v) {
    const struct value *goal = pyjson_get(v, "instructions"), *criteria = pyjson_get(v, "criteria");
    if (!is_name(id))
        return decision_refuse(d, "question names must contain 1 to 256 characters");
    if (!says(v, "type", "choice"))
        return decision_refuse(d, "only choice questions are supported");
    if (pyjson_count(v) > (size_t)1 + (goal != NULL) + (criteria != NULL))
        return decision_refuse(d, "unsupported question fields");
    if (!goal)
        return decision_refuse(d, "instructions is required for every question");
    if (!has_members(criteria, DECISION_LETTERS))
        return decision_refuse(d, "choice requires 1 to 26 options");
    struct buf scratch = {0};
    enum status status = check_question_text(d, goal, criteria, &scratch);
    buf_free(&scratch);
    return status;
}

static void explain_damage(struct image_file file, uint32_t index, struct error *err) {
    (void)file, (void)index;
    error_set(err, ST_INVALID, "invalid image data");
}

static enum status check_file(struct decision *d, struct image_file file, const char *labelled) {
    if (file.len > MOST_IMAGE_BYTES)
        return decision_refuse(d, "image exceeds 4 MiB");
    const char *format = pictures_format(file);
    if (format && strcmp(format, labelled) != 0)
        return decision_refuse(d, "image format does not match its MIME type");
    struct image_header header;
    if (!format || image_read_header(file, UINT64_MAX, &header, &(struct error){0}) != ST_OK)
        return decision_refuse(d, "invalid image data");
    uint64_t longer = MAX(header.size.width, header.size.height);
    uint64_t shorter = MIN(header.size.width, header.size.height);
    if (longer > DECISION_MOST_ASPECT * shorter)
        return decision_refuse(d, "image aspect ratio must not exceed 200:1");
    if (longer > LONGEST_SIDE || longer * shorter > MOST_PIXELS || header.animated)
        return decision_refuse(
            d, "image must be single-frame, at most 2048 per side and 1048576 pixels");
    d->n_sound_pictures++;
    return ST_OK;
}

static enum status read_image(struct decision *d, const struct value *state) {
    const struct value *image = pyjson_get(state, "image");
    if (!image || pyjson_count(state) != 1)
        return decision_refuse(d, "state must contain exactly one image data URL");
    if (pyjson_kind(image) != PYJSON_STRING)
        return decision_refuse(d, "state.image must be a PNG/JPEG base64 data URL");
    struct span url = pyjson_string(image);
    bool is_png = span_starts_with(url, span_of("data:image/png;base64,"));
    if (!is_png && !span_starts_with(url, span_of("data:image/jpeg;base64,")))
        return decision_refuse(d, "only inline PNG/JPEG images are supported");
    struct span base64 = span_cut(url, span_find(url, 0, span_of(",")) + 1, url.len);
    if (base64.len > (size_t)4 * CEIL_DIV(MOST_IMAGE_BYTES, 3))
        return decision_refuse(d, "encoded image exceeds 4 MiB");
    enum status status = pictures_add(d, base64);
    if (status == ST_INVALID)
        return decision_refuse(d, "invalid image data");
    TRY(status);
    return check_file(d, d->request->images[0], is_png ? "PNG" : "JPEG");
}

static enum status read_screenshot(struct decision *d, struct span text) {
    TRY(read_body(d, text, SCREENSHOT_BODY_MIB));
    const struct value *body = pyjson_root(d->document);
    const struct value *state = pyjson_get(body, "state"),
                       *questions = pyjson_get(body, "questions");
    if (pyjson_count(body) != 3 || !pyjson_get(body, "model") || !state || !questions)
        return decision_refuse(d, "request must contain model, state and questions only");
    if (!says(body, "model", d->model->name))
        return decision_refuse(d, "model must be %s", d->model->name);
    if (!has_members(questions, SCREENSHOT_QUESTIONS))
        return decision_refuse(d, "questions must contain 1 to 8 questions");
    for (size_t i = 0; i < pyjson_count(questions); i++)
        TRY(check_screenshot_question(d, pyjson_key(questions, i), pyjson_item(questions, i)));
    TRY(read_image(d, state));
    size_t at;
    struct prompt_length length = {0};
    TRY(ask_all(d, questions, NULL, &at, &length));
    if (length.fits)
        return ST_OK;
    return decision_refuse(d, "processed prompt exceeds %u tokens or is empty",
                           questions_limit(d->model, d->request->max_model_len));
}

const struct contract cua_screenshot_contract = {.name = "cua-s1-screenshot",
                                                 .read = read_screenshot,
                                                 .explain_damage = explain_damage,
                                                 .failure = "inference failed"};
