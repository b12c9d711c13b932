/* html.h: a report as one page that needs no other file, no network and no script. Any thread. */
#pragma once

#include <jansson.h>
#include <stdio.h>

void html_write(const json_t *report, FILE *out);
