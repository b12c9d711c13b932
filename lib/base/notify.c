#include "lib/base/notify.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <systemd/sd-daemon.h>

#include "lib/base/clock.h"

enum { FEEDS_PER_TIMEOUT = 10 };

void notify_ready(const char *status) {
    sd_notifyf(0, "READY=1\nSTATUS=%s", status);
}

void notify_status(const char *status) {
    sd_notifyf(0, "STATUS=%s", status);
}

void notify_stopping(const char *status) {
    sd_notifyf(0, "STOPPING=1\nSTATUS=%s", status);
}

void notify_alive(void) {
    static _Atomic uint64_t due;
    uint64_t now = clock_ns(), timeout_us;
    if (now < due || sd_watchdog_enabled(0, &timeout_us) <= 0)
        return;
    due = now + timeout_us * NS_PER_US / FEEDS_PER_TIMEOUT;
    sd_notify(0, "WATCHDOG=1");
}

void notify_disown(void) {
    unsetenv("NOTIFY_SOCKET");
    unsetenv("WATCHDOG_USEC");
    unsetenv("WATCHDOG_PID");
}
