#include "lib/text/marked.h"

#include <string.h>

void marked_append(struct marked *m, const char *text, size_t len, bool from_user) {
    buf_append(&m->text, text, len);
    memset(buf_reserve(&m->marks, len), from_user, len);
    buf_commit(&m->marks, len);
}

void marked_copy(struct marked *m, const struct marked *from, size_t begin, size_t end) {
    if (begin == end)
        return;
    buf_append(&m->text, from->text.data + begin, end - begin);
    buf_append(&m->marks, from->marks.data + begin, end - begin);
}

size_t marked_find_token(const struct marked *m, size_t from, const char *spelling) {
    size_t len = strlen(spelling);
    while (from < m->text.len) {
        const char *hit = memmem(m->text.data + from, m->text.len - from, spelling, len);
        if (!hit)
            break;
        size_t at = (size_t)(hit - m->text.data);
        if (marks_allow_token(m->marks.data, at, at + len))
            return at;
        from = at + 1;
    }
    return m->text.len;
}

void marked_truncate(struct marked *m, size_t len) {
    if (len >= m->text.len)
        return;
    m->text.len = m->marks.len = len;
    m->text.data[len] = m->marks.data[len] = '\0';
}

void marked_free(struct marked *m) {
    buf_free(&m->text);
    buf_free(&m->marks);
}
