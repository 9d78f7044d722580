/* Starts a process that makes a list of system calls, the last of which is its execve.
 *
 * Python can run nothing between vfork and execve, and a fork would copy the node's page tables.
 * What the calls are is up to spawning.py.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

struct step {
    long number, arguments[5];
};

struct failure {
    long step, error;
};

static _Noreturn void run(const struct step *steps, long count, volatile struct failure *failure) {
    sigset_t none;
    sigemptyset(&none);
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL); /* A handler would run in the node's memory. */
    sigprocmask(SIG_SETMASK, &none, NULL);
    for (long at = 0; at < count; at++) {
        const long *given = steps[at].arguments;
        if (syscall(steps[at].number, given[0], given[1], given[2], given[3], given[4]) < 0) {
            failure->step = at;
            failure->error = errno;
            break;
        }
    }
    _exit(127);
}

/* Returns the pid, or -1 with the failure, whose step is -1 if no process could start. */
int spawn(const struct step *steps, long count, volatile struct failure *failure) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    failure->step = -1;
    failure->error = 0;
    pid_t pid = vfork();
    if (pid == 0)
        run(steps, count, failure);
    if (pid < 0)
        failure->error = errno;
    else if (failure->error)
        waitpid(pid, NULL, 0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure->error ? -1 : pid;
}
