#include "deploy/private_cluster.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The URL is the first line of its output, written whole. False if it ends first. */
static bool await_url(struct private_cluster *c) {
    struct pollfd fds[] = {{.fd = c->output, .events = POLLIN}, {.events = POLLIN}};
    while (!fds[0].revents) {
        fds[1].fd = c->serve.log_fd;
        poll(fds, 2, -1);
        child_relay(&c->serve);
    }
    if (read(c->output, c->url, sizeof c->url - 1) <= 0)
        return false;
    c->url[strcspn(c->url, "\n")] = '\0';
    return true;
}

enum status private_cluster_start(struct private_cluster *cluster, struct error *err) {
    int output[2];
    if (pipe2(output, O_CLOEXEC) != 0)
        return error_set(err, ST_IO, "cannot start a cluster: %s", strerror(errno));
    *cluster = (struct private_cluster){.output = output[0]};
    /* These would be those of this machine's real cluster. */
    unsetenv("TESSERA_ROUTER");
    unsetenv("TESSERA_ADMIN_PORT");
    unsetenv("TESSERA_API_KEY_FILE");
    unsetenv("TESSERA_SSL_CERTFILE");
    unsetenv("TESSERA_SSL_KEYFILE");
    const char *gpus = getenv("TESSERA_GPUS");
    if (gpus)
        setenv("TESSERA_WORKER_GPUS", gpus, 1);
    unsetenv("TESSERA_GPUS");
    char *const argv[] = {"tessera",
                          "serve",
                          "--host=127.0.0.1",
                          "--port=0",
                          "--log-level=error",
                          "--url-file=/dev/stdout",
                          NULL};
    enum status status = child_start(&cluster->serve, argv, output[1], SIGTERM, err);
    close(output[1]);
    if (status == ST_OK && !await_url(cluster)) {
        child_wait(&cluster->serve);
        status = error_set(err, ST_UNAVAILABLE, "starting failed: %s", cluster->serve.cause);
    }
    if (status != ST_OK)
        close(output[0]);
    return status;
}

void private_cluster_stop(struct private_cluster *cluster) {
    kill(cluster->serve.pid, SIGTERM);
    child_wait(&cluster->serve);
    close(cluster->output);
}
