#include "lib/text/tokenizer/steps.h"

#include <string.h>

struct walk {
    const char *list;
    step_reader *read;
    void *target;
    int count;
};

static void walk_step(struct walk *w, const struct fields *step) {
    const char *type = fields_string(step, "type", "");
    if (strcmp(type, "Sequence") == 0) {
        const json_t *list = fields_array(step, w->list);
        for (size_t i = 0; i < json_array_size(list); i++) {
            struct fields item = *step;
            item.object = json_array_get(list, i);
            walk_step(w, &item);
        }
    } else if (++w->count > MAX_STEPS) {
        fields_fail(step, w->list, "has more than %d steps", MAX_STEPS);
    } else if (!w->read(w->target, type, step)) {
        fields_fail(step, "type", "'%s' is not supported", type);
    }
}

void steps_read(const struct fields *root, const char *key, const char *list, step_reader *read,
                void *target) {
    struct fields step = fields_child(root, key);
    if (step.object)
        walk_step(&(struct walk){list, read, target, 0}, &step);
}
