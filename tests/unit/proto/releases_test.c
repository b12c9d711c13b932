/* Every release's messages, as tests/fixtures/protocol keeps them, must still mean what they did.
 * A record there is two lines: a type with a message in protobuf's text form, and its bytes in
 * hexadecimal, from `protoc --encode`. Those files never change: a release adds its own. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <glob.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/macros.h"
#include "proto/tessera.pb-c.h"

static void print_fields(struct buf *out, const ProtobufCMessage *message);

/* Prints nothing for a zero, and returns the size of one value. */
static size_t print_value(struct buf *out, const ProtobufCFieldDescriptor *f, const void *at) {
#define PRINT(type, format, shown)                                                                 \
    do {                                                                                           \
        type const value = *(type const *)at;                                                      \
        if (value)                                                                                 \
            buf_printf(out, " %s: " format, f->name, shown);                                       \
        return sizeof value;                                                                       \
    } while (0)
    const ProtobufCBinaryData *bytes = at;
    switch (f->type) {
    case PROTOBUF_C_TYPE_UINT32:
        PRINT(uint32_t, "%" PRIu32, value);
    case PROTOBUF_C_TYPE_SINT32:
        PRINT(int32_t, "%" PRId32, value);
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
        PRINT(uint64_t, "%" PRIu64, value);
    case PROTOBUF_C_TYPE_FLOAT:
        PRINT(float, "%g", value);
    case PROTOBUF_C_TYPE_BOOL:
        PRINT(protobuf_c_boolean, "%s", "true");
    case PROTOBUF_C_TYPE_ENUM:
        PRINT(int, "%s", protobuf_c_enum_descriptor_get_value(f->descriptor, value)->name);
    case PROTOBUF_C_TYPE_STRING:
        if (**(char *const *)at)
            buf_printf(out, " %s: \"%s\"", f->name, *(char *const *)at);
        return sizeof(char *);
    case PROTOBUF_C_TYPE_BYTES:
        if (bytes->len)
            buf_printf(out, " %s: \"%.*s\"", f->name, (int)bytes->len, bytes->data);
        return sizeof *bytes;
    default:
        assert_int_equal(f->type, PROTOBUF_C_TYPE_MESSAGE);
        if (*(ProtobufCMessage *const *)at) {
            buf_printf(out, " %s {", f->name);
            print_fields(out, *(ProtobufCMessage *const *)at);
            buf_puts(out, " }");
        }
        return sizeof(ProtobufCMessage *);
    }
}

static void print_fields(struct buf *out, const ProtobufCMessage *message) {
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *f = &message->descriptor->fields[i];
        const char *at = (const char *)message + f->offset;
        const void *quantifier = (const char *)message + f->quantifier_offset;
        size_t count =
            !(f->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) || *(const uint32_t *)quantifier == f->id;
        if (f->label == PROTOBUF_C_LABEL_REPEATED) {
            count = *(const size_t *)quantifier;
            at = *(const char *const *)at;
        }
        while (count--)
            at += print_value(out, f, at);
    }
}

static const ProtobufCMessageDescriptor *type_of(const char *text) {
    static const ProtobufCMessageDescriptor *const types[] = {
        &pb__challenge__descriptor, &pb__sealed__descriptor, &pb__hello__descriptor,
        &pb__welcome__descriptor, &pb__message__descriptor};
    size_t i = 0;
    while (i + 1 < COUNT_OF(types) && strstr(text, types[i]->short_name) != text)
        i++;
    return types[i];
}

/* The bytes must read as the text, and be what this release writes for it. */
static void check_record(const char *text, const struct buf *bytes) {
    ProtobufCMessage *message =
        protobuf_c_message_unpack(type_of(text), NULL, bytes->len, (const uint8_t *)bytes->data);
    assert_non_null(message);
    struct buf read = {0}, written = {0};
    buf_puts(&read, message->descriptor->short_name);
    print_fields(&read, message);
    assert_string_equal(read.data, text);
    assert_int_equal(protobuf_c_message_get_packed_size(message), bytes->len);
    protobuf_c_message_pack(message, (uint8_t *)buf_reserve(&written, bytes->len));
    assert_memory_equal(written.data, bytes->data, bytes->len);
    protobuf_c_message_free_unpacked(message, NULL);
    buf_free(&read);
    buf_free(&written);
}

static void check_file(const char *path) {
    static const char unknown_field[] = "\xc2\x3e\x04next"; /* number 1000 */
    struct buf file = {0};
    struct error err;
    assert_int_equal(file_read(path, &file, &err), ST_OK);
    assert_true(file.len > 0);
    for (char *rest = file.data; rest && *rest;) {
        const char *text = strsep(&rest, "\n"), *hex = strsep(&rest, "\n");
        struct buf bytes = {0};
        for (; hex && hex[0] && hex[1]; hex += 2)
            buf_putc(&bytes, (char)strtoul((char[]){hex[0], hex[1], 0}, NULL, 16));
        check_record(text, &bytes);
        buf_puts(&bytes, unknown_field);
        check_record(text, &bytes);
        buf_free(&bytes);
    }
    buf_free(&file);
}

static void released_messages_keep_their_meaning(void **state) {
    (void)state;
    glob_t files;
    assert_int_equal(glob("tests/fixtures/protocol/*.txt", 0, NULL, &files), 0);
    for (size_t i = 0; i < files.gl_pathc; i++)
        check_file(files.gl_pathv[i]);
    globfree(&files);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(released_messages_keep_their_meaning)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
