/* router.h: the router's flags. */
#pragma once

#include "lib/base/flags.h"

enum contract_choice { CONTRACT_AUTO, CONTRACT_NONE, CONTRACT_CUA_TEXT, CONTRACT_CUA_SCREENSHOT };

/* A string is NULL if its flag was not given. Times are in seconds. */
struct router_options {
    const char *host;
    int64_t port;
    const char *url_file;
    const char *served_model_name;
    enum contract_choice decision_contract;

    const char *api_key, *api_key_file;
    const char *ssl_certfile, *ssl_keyfile;
    const char *allowed_origins, *allowed_methods, *allowed_headers;
    bool allow_credentials;

    const char *chat_template;                /* a path */
    const char *default_chat_template_kwargs; /* JSON */
    const char *mm_processor_kwargs;          /* JSON */
    const char *limit_mm_per_prompt;          /* JSON, or image=N */
    bool enable_cross_request_batching;
    int64_t preprocess_threads; /* 0: one for each core this process may use */

    bool separate_reasoning, enable_image_urls, allow_private_image_urls;
    const char *allowed_media_domains; /* with commas between */
    double image_fetch_timeout;
    int64_t max_image_redirects;

    int64_t max_body_bytes, max_image_bytes, max_image_pixels;
    int64_t max_json_depth, max_json_values, max_decision_tokens;
    double upload_timeout;

    int64_t max_connections, max_requests;
    int64_t body_memory, pixel_memory, embedding_memory, embedding_cache_bytes;
    double slow_reader_timeout, pool_wait_timeout, queue_timeout;
    double shutdown_delay, shutdown_timeout;
};

extern const struct flag router_flags[];
