/* Makes the image's systemd PID 1, with the agent as its child. */
#include "agent.h"

#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include <linux/capability.h>

enum { POLL_INTERVAL_US = 10000 };

static const char *find_systemd(void)
{
    static const char *const PATHS[] = {"/usr/lib/systemd/systemd", "/lib/systemd/systemd"};
    for (size_t i = 0; i < COUNT(PATHS); i++)
        if (access(PATHS[i], X_OK) == 0)
            return PATHS[i];
    return NULL;
}

static void set_signal_mask(int (*fill)(sigset_t *))
{
    sigset_t signals;
    fill(&signals);
    sigprocmask(SIG_SETMASK, &signals, NULL);
}

/* Returns in the agent's new process. Without a systemd it changes nothing, and the node says so. */
void hand_over_to_systemd(void)
{
    const char *systemd = find_systemd();
    if (!systemd)
        return;
    /* If systemd mounted this, it would cover the node's /run/e2b. */
    mkdir("/run", 0755);
    require(mount("tmpfs", "/run", "tmpfs", MS_NOSUID | MS_NODEV, "mode=755") == 0, "mount /run");
    pid_t agent = fork();
    require(agent >= 0, "fork");
    if (agent == 0) {
        setsid();
        set_signal_mask(sigfillset); /* as far as it can, it stays as deaf as an init */
        return;
    }
    /* The node makes this after it has written the host name and the name server. */
    while (access("/run/e2b", F_OK) != 0)
        usleep(POLL_INTERVAL_US);
    set_signal_mask(sigemptyset);
    /* Images are made for containers: they have no udev, and must leave the links alone. */
    prctl(PR_CAPBSET_DROP, CAP_SYS_MODULE); /* or it runs kmod; modules still load on demand */
    execle(systemd, systemd, NULL, (const char *[]){"container=other", NULL});
    require(false, systemd);
}
