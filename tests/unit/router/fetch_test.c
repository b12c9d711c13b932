/* The rule for addresses is tried as a function. Connections go only to this test's own ports. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <arpa/inet.h>
#include <curl/curl.h>
#include <netdb.h>
#include <poll.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/base/thread.h"
#include "router/fetch/fetch.h"
#include "router/fetch/reach.h"

static const char *kind_of(const char *text) {
    struct sockaddr_in four = {.sin_family = AF_INET};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6};
    bool is_four = inet_pton(AF_INET, text, &four.sin_addr);
    assert_true(is_four || inet_pton(AF_INET6, text, &six.sin6_addr));
    const char *kind = reach_refusal(is_four ? (struct sockaddr *)&four : (struct sockaddr *)&six);
    return kind ? kind : "public";
}

static void addresses_are_judged_to_the_edges_of_their_blocks(void **state) {
    (void)state;
    static const char *const kinds[][2] = {
        {"loopback", "127.0.0.1 127.255.255.255 ::1 ::ffff:127.0.0.1 2002:7f00:1::"},
        {"private", "10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.0 100.64.0.0 "
                    "100.127.255.255 168.63.129.16 fc00:: fdff::1 64:ff9b::10.0.0.1"},
        {"link-local", "169.254.0.0 169.254.255.255 fe80::1 febf:: ::ffff:169.254.1.1"},
        {"reserved", "0.0.0.0 0.1.2.3 192.0.0.192 192.0.2.1 198.19.255.255 224.0.0.1 240.0.0.0 "
                     "255.255.255.255 :: ::10.0.0.1 ff02::1 fec0::1 2001::1 2001:db8::1 "
                     "64:ff9b:1::1 3fff::1 4000::1"},
        {"public", "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 "
                   "128.0.0.0 169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.167.0.1 "
                   "192.169.0.0 198.20.0.0 223.255.255.255 2001:200::1 2a00::1 ::ffff:11.0.0.0 "
                   "64:ff9b::11.0.0.0 2002:b00::"},
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        char address[64];
        int used;
        for (const char *at = kinds[i][1]; sscanf(at, "%63s%n", address, &used) == 1; at += used)
            if (strcmp(kind_of(address), kinds[i][0]) != 0)
                fail_msg("%s is taken for %s", address, kind_of(address));
    }
    assert_non_null(reach_refusal(&(struct sockaddr){.sa_family = AF_UNIX}));
}

static void hosts_match_whole_and_schemes_are_two(void **state) {
    (void)state;
    struct error err;
    const char *hosts = "a.test, B.test";
    assert_int_equal(fetch_check_url("HTTPS://b.TEST:8/x", hosts, &err), ST_OK);
    assert_int_equal(fetch_check_url("http://c.test/", NULL, &err), ST_OK);
    static const char *const refused[] = {
        "http://x.a.test/",     "http://a.test.c.test/", "http://a.tes/", "http://a.test@c.test/",
        "http://c.test#a.test", "ftp://a.test/",         "file:///a",     "http://"};
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        assert_int_equal(fetch_check_url(refused[i], hosts, &err), ST_INVALID);
}

/* Answers one request. */
struct site {
    int socket;
    in_port_t port;
    char reply[128];
};

static struct site open_site(void) {
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(listener, (struct sockaddr *)&at, sizeof at), 0);
    assert_int_equal(listen(listener, 1), 0);
    assert_int_equal(getsockname(listener, (struct sockaddr *)&at, &(socklen_t){sizeof at}), 0);
    return (struct site){listener, at.sin_port, "HTTP/1.0 200 OK\r\n\r\nfour"};
}

static void *serve(void *context) {
    const struct site *site = context;
    char request[1024] = "";
    int client = accept(site->socket, NULL, NULL);
    for (size_t len = 0; !strstr(request, "\r\n\r\n") && len + 1 < sizeof request; len++)
        if (read(client, request + len, 1) != 1)
            break;
    send(client, site->reply, strlen(site->reply), MSG_NOSIGNAL);
    close(client);
    return NULL;
}

static in_port_t open_port;

static const char *refuse_other_ports(const struct sockaddr *address) {
    return ((const struct sockaddr_in *)address)->sin_port == open_port ? NULL : "private";
}

static atomic_bool lookup_began, lookup_ended;
static sem_t lookup_may_end;

/* In place of the C library's, so that no name is ever sent to a resolver. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **out) {
    (void)name, (void)service, (void)hints, (void)out;
    lookup_began = true;
    sem_wait(&lookup_may_end);
    usleep(300000); /* for a fetch that does not wait to return first */
    lookup_ended = true;
    return EAI_NONAME;
}

static bool leaves_during_a_lookup(void *context) {
    (void)context;
    return lookup_began;
}

static enum status fetch_from(struct site *site, uint64_t already, struct error *err) {
    atomic_uint_fast64_t in_flight = already, paid_at = 0;
    lookup_began = false;
    struct fetch_rules rules = {.refusal = refuse_other_ports,
                                .max_redirects = 1,
                                .max_file_bytes = 4,
                                .max_total_bytes = 4,
                                .deadline_ns = UINT64_MAX,
                                .is_abandoned = leaves_during_a_lookup,
                                .lookups_paid_at = &paid_at,
                                .bytes_in_flight = &in_flight,
                                .max_bytes_in_flight = 10};
    struct download d = {.url = xasprintf("http://127.0.0.1:%d", ntohs(site->port)), .label = "it"};
    open_port = site->port;
    pthread_t server = thread_start(serve, site);
    enum status status = fetch_all(&d, 1, &rules, err);
    if (status == ST_INVALID) /* it may never have been asked */
        shutdown(site->socket, SHUT_RDWR);
    pthread_join(server, NULL);
    assert_int_equal(in_flight, already);
    if (status == ST_OK)
        assert_string_equal(d.file.data, "four");
    free(d.url);
    buf_free(&d.file);
    return status;
}

static void the_rule_is_asked_again_at_a_redirect(void **state) {
    (void)state;
    struct site first = open_site(), second = open_site();
    snprintf(first.reply, sizeof first.reply,
             "HTTP/1.0 302 Found\r\nLocation: http://127.0.0.1:%d/\r\n\r\n", ntohs(second.port));
    struct error err;
    assert_int_equal(fetch_from(&first, 0, &err), ST_INVALID);
    assert_non_null(strstr(err.text, "after a redirect: its host has a private address"));
    assert_int_equal(poll(&(struct pollfd){.fd = second.socket, .events = POLLIN}, 1, 0), 0);
    close(first.socket);
    close(second.socket);
}

static void a_proxy_in_the_environment_is_not_used(void **state) {
    (void)state;
    struct site site = open_site(), proxy = open_site();
    char url[32];
    snprintf(url, sizeof url, "http://127.0.0.1:%d", ntohs(proxy.port));
    setenv("http_proxy", url, 1);
    unsetenv("no_proxy");
    unsetenv("NO_PROXY");
    assert_int_equal(fetch_from(&site, 0, &(struct error){0}), ST_OK);
    unsetenv("http_proxy");
    close(site.socket);
    close(proxy.socket);
}

static void all_fetches_share_one_budget(void **state) {
    (void)state;
    struct site site = open_site();
    assert_int_equal(fetch_from(&site, 6, &(struct error){0}), ST_OK);
    assert_int_equal(fetch_from(&site, 7, &(struct error){0}), ST_BUSY);
    close(site.socket);
}

/* Returns when the lookups left behind are then paid for. */
static uint64_t abandon_a_lookup(uint64_t paid_before) {
    atomic_uint_fast64_t in_flight = 0, paid_at = paid_before;
    struct fetch_rules rules = {.refusal = refuse_other_ports,
                                .deadline_ns = UINT64_MAX,
                                .is_abandoned = leaves_during_a_lookup,
                                .bytes_in_flight = &in_flight,
                                .lookups_paid_at = &paid_at};
    struct download d = {.url = "http://slow.invalid/", .label = "it"};
    lookup_began = lookup_ended = false;
    assert_int_equal(fetch_all(&d, 1, &rules, &(struct error){0}), ST_INVALID);
    return paid_at;
}

static void only_so_many_lookups_are_left_running(void **state) {
    (void)state;
    sem_init(&lookup_may_end, 0, 1);
    abandon_a_lookup(clock_ns() + 3600 * NS_PER_S);
    assert_true(lookup_ended);
#if LIBCURL_VERSION_NUM >= 0x075700
    uint64_t now = clock_ns();
    assert_true(abandon_a_lookup(0) > now);
    assert_false(lookup_ended);
    sem_post(&lookup_may_end);
    while (!lookup_ended)
        usleep(10000);
#endif
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(addresses_are_judged_to_the_edges_of_their_blocks),
        cmocka_unit_test(hosts_match_whole_and_schemes_are_two),
        cmocka_unit_test(the_rule_is_asked_again_at_a_redirect),
        cmocka_unit_test(a_proxy_in_the_environment_is_not_used),
        cmocka_unit_test(all_fetches_share_one_budget),
        cmocka_unit_test(only_so_many_lookups_are_left_running),
    };
    curl_global_init(CURL_GLOBAL_DEFAULT);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    curl_global_cleanup();
    return failed;
}
