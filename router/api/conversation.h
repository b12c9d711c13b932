/* conversation.h: the parts of request_read_chat. They rewrite the request's JSON in place. */
#pragma once

#include "router/api/request.h"

#define NO_TOOL_CALLING "this model's chat template has no tool calling that the server can read"

/* ---- messages.c ---- */

/* A reader for item i of the list under `key`, which must be an object. */
struct fields conversation_item(const struct fields *f, const char *key, size_t i);
bool conversation_has_role(const json_t *message, const char *role);

/* ---- history.c ---- */

/* Earlier tool calls and their results. Returns the index of each message in the order that the
 * model is to read them, which the caller frees. */
size_t *conversation_read_history(struct request *r, const struct fields *f);

/* ---- tools.c ---- */

/* `tools`, `tool_choice` and `parallel_tool_calls`. */
void conversation_read_tools(struct request *r, const struct fields *f);

/* ---- steering.c ---- */

/* Gives the template a variable, unless chat_template_kwargs has it. Takes the value. */
void conversation_offer(struct request *r, const struct fields *f, const char *name, json_t *value);
/* Whether to reason, under any of the names that clients have for that. */
void conversation_read_reasoning(struct request *r, const struct fields *f);
/* `response_format` and its like. */
void conversation_read_format(struct request *r, const struct fields *f);
