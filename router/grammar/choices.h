/* choices.h: between the two halves of shapes.h. */
#pragma once

#include "router/grammar/shapes.h"

#define RIVAL UINT32_C(0x80000000)

void choices_init(struct shapes *s);
const json_t *choices_schema(const struct shapes *s, uint32_t number);
