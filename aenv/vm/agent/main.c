/* The guest's PID 1, unless it is asked to leave that to systemd.
 *
 * Being init protects it: the OOM killer and `kill -1` skip it, and the kernel drops every
 * signal for which it has no handler. So it installs none, and has nothing to undo in a child. */
#include "agent.h"

#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum { OPEN_FILES_SOFT = 1 << 16, OPEN_FILES_HARD = 1 << 20 };

/* Raises limits, which children inherit. The limit on processes stays at half of what the guest can
 * hold, which leaves the agent room beside a user's fork bomb. */
static void raise_limits(void)
{
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){OPEN_FILES_SOFT, OPEN_FILES_HARD});
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY});
}

static void block_signals(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, SIGPIPE);
    sigprocmask(SIG_BLOCK, &signals, NULL);
}

int main(void)
{
    if (getpid() != 1) {
        fputs("This is the init of aenv's guests. It runs only as PID 1.\n", stderr);
        return 2;
    }
    umask(022);
    mallopt(M_ARENA_MAX, 1); /* one heap for all threads dirties the fewest pages */
    raise_limits();
    block_signals();

    struct agent agent = {.lock = PTHREAD_MUTEX_INITIALIZER};
    init_volumes(&agent);
    load_boot_modules();
    enter_root_disk();
    if (getenv("aenv_init"))
        hand_over_to_systemd();
    agent.random = open("/dev/urandom", O_WRONLY | O_CLOEXEC);
    require(agent.random >= 0, "open /dev/urandom");
    agent.processes = create_process_table();
    agent.listener = set_up_network();
    errno = start_serving(&agent);
    require(errno == 0, "start a thread");
    supervise(agent.processes);
}
