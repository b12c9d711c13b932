#include "deploy/greeting.h"

#include <stdio.h>

/* A 48 x 48 PNG of a red disc on white. */
#define DISC                                                                                       \
    "iVBORw0KGgoAAAANSUhEUgAAADAAAAAwAQMAAABtzGvEAAAABlBMVEX////cAADRUR8qAAAAZUlEQVR42p3PsQ2CUACE" \
    "4Y+TgkoZgVEcyQ10NEZhhFdSEJ6FUWJoCH9zyZ9ccsdpboXwuIJaiQujaBlERy96OvmUYqAVd7JJ0Kho/uWheFF3cmQV" \
    "E8smC7OYKWJh+o7Hc/0dO8sbcRMVbZe+hw8AAAAASUVORK5CYII="

#define CHAT(content)                                                                              \
    "{\"temperature\": 0, \"max_tokens\": 64, "                                                    \
    "\"messages\": [{\"role\": \"user\", \"content\": " content "}]}"
#define CHAT_ABOUT(url, question)                                                                  \
    CHAT("[{\"type\": \"image_url\", \"image_url\": {\"url\": \"" url "\"}}, "                     \
         "{\"type\": \"text\", \"text\": \"" question "\"}]")

static void print_request(const char *url, bool needs_key, const char *data) {
    printf("curl %s/v1/chat/completions -H 'Content-Type: application/json'%s -d %s\n\n", url,
           needs_key ? " -H \"Authorization: Bearer $TESSERA_API_KEY\"" : "", data);
}

void greeting_print(const char *url, bool takes_pictures, bool needs_key, double seconds) {
    printf("\nAfter %.1f s, Tessera is ready at %s\n\nTry it:\n\n", seconds, url);
    if (takes_pictures) {
        print_request(url, needs_key,
                      "'" CHAT_ABOUT("data:image/png;base64," DISC, "What do you see?") "'");
        /* A photograph is too long for an argument, so it goes through standard input. */
        printf("Or with a photograph of your own:\n\n");
        print_request(url, needs_key,
                      "@- <<EOF\n" CHAT_ABOUT("data:image/jpeg;base64,$(base64 -w0 photo.jpg)",
                                              "Describe this picture.") "\nEOF");
    } else {
        print_request(url, needs_key, "'" CHAT("\"What is a mosaic?\"") "'");
    }
    fflush(stdout);
}
