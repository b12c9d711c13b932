/* notify.h: tells systemd how a Type=notify service is doing. Without $NOTIFY_SOCKET these do
 * nothing, and a failure is ignored. Any thread. */
#pragma once

/* Each status is one line for `systemctl status`. */
void notify_ready(const char *status);
void notify_status(const char *status);
void notify_stopping(const char *status);
/* Feeds the watchdog. Call it every second or more often, and only while the program is making
 * progress; it sends no more than ten messages in each WatchdogSec. */
void notify_alive(void);
/* Takes systemd's variables out of the environment. For a child, which must not speak for the
 * service; before it starts a thread. */
void notify_disown(void);
