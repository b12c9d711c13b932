#include "loadtest/workload.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/base64.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/rng.h"
#include "loadtest/colour.h"
#include "loadtest/replay.h"

struct workload {
    const struct settings *settings;
    char *model;     /* as JSON */
    char **pictures; /* in base64 */
    size_t n_pictures;
    struct replay *replay;
};

/* Common enough to be one token each, after a space, in any real tokenizer. */
static const char *const words[] = {
    "air",   "back",  "bird",  "black", "blue",  "boat", "book",  "box",   "call", "car",  "city",
    "cold",  "come",  "day",   "dog",   "door",  "down", "end",   "eye",   "face", "far",  "field",
    "find",  "fire",  "fish",  "food",  "give",  "good", "green", "hand",  "high", "home", "house",
    "keep",  "land",  "light", "line",  "long",  "look", "make",  "map",   "moon", "name", "near",
    "night", "old",   "open",  "paper", "place", "rain", "red",   "river", "road", "room", "sea",
    "small", "stone", "sun",   "table", "time",  "tree", "water", "white", "wind"};

enum stream { STREAM_NUMBERS, STREAM_WORDS, STREAM_PICTURES, STREAM_ARRIVALS, STREAM_HANG_UPS };

static uint64_t random_for(const struct workload *w, enum stream stream, size_t index) {
    return rng_at(rng_at((uint64_t)w->settings->seed, stream), index);
}

static size_t turn_of(const struct workload *w, size_t request) {
    size_t warmups = (size_t)w->settings->num_warmups;
    return request < warmups ? 0 : (request - warmups) % (size_t)w->settings->turns;
}

/* Requests with new pictures are spread evenly, so their share is exact. This many come before one.
 */
static size_t image_requests(const struct workload *w, size_t before) {
    size_t warmups = (size_t)w->settings->num_warmups, turns = (size_t)w->settings->turns;
    if (w->settings->workload == WORKLOAD_CHAT && before > warmups)
        return warmups + (before - warmups + turns - 1) / turns;
    return (size_t)ceil((double)before * w->settings->image_share);
}

static bool has_images(const struct workload *w, size_t request) {
    return image_requests(w, request + 1) > image_requests(w, request);
}

static void make_picture(const struct workload *w, size_t index, struct buf *file) {
    const struct settings *s = w->settings;
    uint64_t seed = random_for(w, STREAM_PICTURES, index);
    size_t each = (size_t)s->images_per_request;
    /* An agent's screenshot is that of its first turn, but for a corner. */
    size_t turn = s->workload == WORKLOAD_AGENT ? turn_of(w, index / each) : 0;
    if (turn)
        picture_make_changed(random_for(w, STREAM_PICTURES, index - turn * each), seed,
                             s->image_width, s->image_height, s->image_format, file);
    else
        picture_make(seed, s->image_width, s->image_height, s->image_format, file);
}

static enum status make_pictures(struct workload *w, size_t count, struct error *err) {
    const struct settings *s = w->settings;
    size_t capacity = 0;
    double bytes = 0;
    for (size_t i = 0; i < count; i++) {
        struct buf file = {0}, text = {0};
        make_picture(w, i, &file);
        base64_encode(&text, file.data, file.len);
        w->pictures = xgrow(w->pictures, &capacity, i + 1, sizeof *w->pictures);
        w->pictures[w->n_pictures++] = xmemdup(text.data, text.len);
        bytes += (double)text.len;
        buf_free(&file);
        buf_free(&text);
        /* They are all much alike, so the first already tells. */
        double expected = bytes / (double)w->n_pictures * (double)count;
        if (expected > (double)s->max_image_memory)
            return error_set(err, ST_TOO_LARGE,
                             "%zu pictures would take about %.0f MiB; raise --max-image-memory, "
                             "lower --num-prompts, or repeat pictures with --distinct-images",
                             count, ceil(expected / (1 << 20)));
    }
    return ST_OK;
}

struct workload *workload_new(const struct settings *s, struct error *err) {
    json_t *model = json_string(s->model);
    if (!model) {
        error_set(err, ST_INVALID, "--model is not UTF-8");
        return NULL;
    }
    struct workload *w = xcalloc(1, sizeof *w);
    w->settings = s;
    w->model = json_dumps(model, JSON_ENCODE_ANY);
    json_decref(model);
    size_t count = image_requests(w, (size_t)(s->num_warmups + s->num_prompts)) *
                   (size_t)s->images_per_request;
    if (s->distinct_images)
        count = MIN(count, (size_t)s->distinct_images);
    if (s->replay)
        w->replay = replay_read(s->replay, s->model, (size_t)s->max_image_memory, err);
    if (s->replay ? w->replay != NULL : make_pictures(w, count, err) == ST_OK)
        return w;
    workload_free(w);
    return NULL;
}

void workload_free(struct workload *w) {
    if (!w)
        return;
    for (size_t i = 0; i < w->n_pictures; i++)
        free(w->pictures[i]);
    free(w->pictures);
    replay_free(w->replay);
    free(w->model);
    free(w);
}

/* The first words spell the request's number, so no two prompts share more than a few. */
static void append_prompt(const struct workload *w, size_t request, struct buf *body) {
    enum { NUMBER_WORDS = 5 };
    uint64_t number = random_for(w, STREAM_NUMBERS, 0) + request;
    struct rng rng = {.seed = random_for(w, STREAM_WORDS, request)};
    for (int64_t i = 0; i < w->settings->input_len; i++, number /= COUNT_OF(words)) {
        buf_puts(body, i ? " " : "\"");
        buf_puts(body, words[(i < NUMBER_WORDS ? number : rng_next(&rng)) % COUNT_OF(words)]);
    }
    buf_putc(body, '"');
}

static void append_parts(const struct workload *w, size_t request, struct buf *body) {
    size_t count = (size_t)w->settings->images_per_request;
    size_t first = image_requests(w, request) * count;
    buf_putc(body, '[');
    for (size_t i = 0; i < count; i++) {
        buf_printf(body, PICTURE_PART_START, picture_format_name(w->settings->image_format));
        buf_puts(body, w->pictures[(first + i) % w->n_pictures]);
        buf_puts(body, PICTURE_PART_END);
    }
    buf_puts(body, "{\"type\":\"text\",\"text\":");
    append_prompt(w, request, body);
    buf_puts(body, "}]");
}

static const char body_end[] = "]}";

static void end_with_question(const struct workload *w, size_t request, struct buf *body) {
    buf_puts(body, "{\"role\":\"user\",\"content\":");
    if (has_images(w, request))
        append_parts(w, request, body);
    else
        append_prompt(w, request, body);
    buf_putc(body, '}');
    buf_puts(body, body_end);
}

/* Written by hand: nothing here needs escaping, and jansson would take milliseconds a picture. */
static void append_body(const struct workload *w, size_t request, struct buf *body) {
    const struct settings *s = w->settings;
    buf_printf(body,
               "{\"model\":%s,\"stream\":true,\"stream_options\":{\"include_usage\":true},"
               "\"max_tokens\":%" PRId64 ",\"temperature\":%g,%s"
               "\"messages\":[",
               w->model, s->max_tokens, s->temperature,
               s->ignore_eos ? "\"ignore_eos\":true," : "");
    end_with_question(w, request, body);
}

/* Waits and chunks are spread over their logarithms, so that every stage of a request sees some
 * leave, however fast the server is. */
static void plan_hang_up(const struct workload *w, size_t number, struct request *r) {
    struct rng rng = {.seed = random_for(w, STREAM_HANG_UPS, number)};
    if (rng_unit(rng_next(&rng)) >= w->settings->hang_up_share)
        return;
    r->hang_up = HANG_UP_AFTER_BYTES + rng_below(&rng, r->unstreamed ? 2 : 3);
    double part = rng_unit(rng_next(&rng));
    double tokens = (double)(r->answer_tokens ? r->answer_tokens : w->settings->max_tokens);
    if (r->hang_up == HANG_UP_AFTER_BYTES)
        r->hang_up_after = (size_t)(part * (double)r->body.len);
    else
        r->hang_up_after = (size_t)pow(r->hang_up == HANG_UP_AFTER_MS ? 2000 : tokens, part);
}

size_t workload_count(const struct workload *w) {
    return w->settings->num_prompts ? (size_t)w->settings->num_prompts : replay_count(w->replay);
}

static bool continues(const struct workload *w, size_t number) {
    const struct settings *s = w->settings;
    return turn_of(w, number + 1) > 0 &&
           (s->duration > 0 || number + 1 < (size_t)(s->num_warmups + s->num_prompts));
}

void workload_request(const struct workload *w, size_t number, struct request *out) {
    size_t warmups = (size_t)w->settings->num_warmups;
    if (w->settings->soak) {
        colour_request(random_for(w, STREAM_PICTURES, number), w->model, out);
    } else if (w->replay) {
        replay_request(w->replay, number < warmups ? number : number - warmups, out);
    } else {
        out->has_images = has_images(w, number);
        out->continues = continues(w, number);
        append_body(w, number, &out->body);
    }
    if (number >= warmups)
        plan_hang_up(w, number, out);
}

void workload_follow_up(const struct workload *w, size_t number, const struct request *last,
                        const struct buf *reply, struct request *out) {
    out->has_images = last->has_images;
    out->turn = last->turn + 1;
    out->continues = continues(w, number);
    json_t *message = json_pack("{s:s,s:s%}", "role", "assistant", "content",
                                reply->len ? reply->data : "", reply->len);
    char *text = json_dumps(message, JSON_COMPACT);
    buf_append(&out->body, last->body.data, last->body.len - strlen(body_end));
    buf_printf(&out->body, ",%s,", text);
    end_with_question(w, number, &out->body);
    plan_hang_up(w, number, out);
    free(text);
    json_decref(message);
}

double workload_gap(const struct workload *w, size_t request) {
    return -logf(rng_unit(random_for(w, STREAM_ARRIVALS, request))) / w->settings->request_rate;
}
