/* form.h: reads multipart and URL-encoded forms. Pure functions. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/error.h"

/* Both arguments are borrowed for the call. A name is cut to 63 bytes. A failure stops the reading.
 */
typedef enum status form_field_handler(void *context, const char *name, const char *value,
                                       size_t len, struct error *err);

/* Whether the request is a form. curl labels any body as one, so JSON by that name is not. */
bool form_is_form(const char *content_type, const char *body, size_t len);
/* Gives each field to the handler, in order, but for those left empty, as a browser sends them:
 * with no value and no file name. ST_INVALID if the form is broken. */
enum status form_read(const char *content_type, const char *body, size_t len,
                      form_field_handler *handle, void *context, struct error *err);
