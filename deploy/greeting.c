#include "deploy/greeting.h"

#include <stdio.h>

#include "lib/base/macros.h"

/* A 48 x 48 PNG of a red disc on white. */
#define DISC                                                                                       \
    "iVBORw0KGgoAAAANSUhEUgAAADAAAAAwAQMAAABtzGvEAAAABlBMVEX////cAADRUR8qAAAAZUlEQVR42p3PsQ2CUACE" \
    "4Y+TgkoZgVEcyQ10NEZhhFdSEJ6FUWJoCH9zyZ9ccsdpboXwuIJaiQujaBlERy96OvmUYqAVd7JJ0Kho/uWheFF3cmQV" \
    "E8smC7OYKWJh+o7Hc/0dO8sbcRMVbZe+hw8AAAAASUVORK5CYII="

#define CHAT_ROUTE "/v1/chat/completions"
#define CHAT(content)                                                                              \
    "{\"temperature\": 0, \"max_tokens\": 64, "                                                    \
    "\"messages\": [{\"role\": \"user\", \"content\": " content "}]}"
#define CHAT_ABOUT(url, question)                                                                  \
    CHAT("[{\"type\": \"image_url\", \"image_url\": {\"url\": \"" url "\"}}, "                     \
         "{\"type\": \"text\", \"text\": \"" question "\"}]")

#define ABOUT_AN_ORDER                                                                             \
    "{\"state\": \"The order arrived damaged.\", \"questions\": {\"team\": {\"type\": "            \
    "\"choice\", "                                                                                 \
    "\"instructions\": \"Who should handle this?\", "                                              \
    "\"criteria\": {\"returns\": null, \"billing\": null}}}}"
#define ABOUT_A_SCREEN(state)                                                                      \
    "{\"model\": \"cua-s1-4b-0.2\", \"state\": " state ", \"questions\": {\"next\": "              \
    "{\"type\": \"choice\", \"instructions\": \"Start recording\", "                               \
    "\"criteria\": {\"record\": \"Click the red button\", \"wait\": \"Wait\"}}}}"

static const struct {
    const char *contract, *data;
} decisions[] = {
    {"d3", "'" ABOUT_AN_ORDER "'"},
    {"cua-s1-text", "'" ABOUT_A_SCREEN("\"button Record (red)\"") "'"},
    {"cua-s1-screenshot",
     "'" ABOUT_A_SCREEN("{\"image\": \"data:image/png;base64," DISC "\"}") "'"},
};

static void print_request(const char *url, const char *route, bool needs_key, const char *data) {
    printf("curl %s%s -H 'Content-Type: application/json'%s -d %s\n\n", url, route,
           needs_key ? " -H \"Authorization: Bearer $TESSERA_API_KEY\"" : "", data);
}

/* NULL for a chat model. */
static const char *find_decision(const struct router_client *router) {
    json_t *model = router_client_decision_model(router);
    const char *data = NULL;
    for (size_t i = 0; i < COUNT_OF(decisions); i++)
        if (json_says(model, "contract", decisions[i].contract))
            data = decisions[i].data;
    json_decref(model);
    return data;
}

void greeting_print(const struct router_client *router, bool takes_pictures, bool needs_key,
                    double seconds) {
    const char *url = router->base, *decision = find_decision(router);
    printf("\nAfter %.1f s, Tessera is ready at %s\n\nTry it:\n\n", seconds, url);
    if (decision) {
        print_request(url, "/v1/systemone", needs_key, decision);
    } else if (takes_pictures) {
        print_request(url, CHAT_ROUTE, needs_key,
                      "'" CHAT_ABOUT("data:image/png;base64," DISC, "What do you see?") "'");
        /* A photograph is too long for an argument, so it goes through standard input. */
        printf("Or with a photograph of your own:\n\n");
        print_request(url, CHAT_ROUTE, needs_key,
                      "@- <<EOF\n" CHAT_ABOUT("data:image/jpeg;base64,$(base64 -w0 photo.jpg)",
                                              "Describe this picture.") "\nEOF");
    } else {
        print_request(url, CHAT_ROUTE, needs_key, "'" CHAT("\"What is a mosaic?\"") "'");
    }
    fflush(stdout);
}
