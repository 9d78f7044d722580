#include "spawn.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <termios.h>

#include <linux/sched.h>

enum { CHILD_STACK_SIZE = 64 << 10, TTY_GROUP = 5 };
enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

/* The child shares the agent's memory until it runs the program, and reports through this. */
struct launch {
    const struct plan *plan;
    int streams[3];
    int error;
    const char *step;
};

void take_plan(struct reader *arguments, struct plan *plan)
{
    *plan = (struct plan){0};
    plan->programs = take_strings(arguments);
    plan->argv = take_strings(arguments);
    plan->environment = take_strings(arguments);
    plan->directories = take_strings(arguments);
    plan->uid = take_integer(arguments);
    plan->gid = take_integer(arguments);
    plan->group_count = take_array(arguments);
    plan->groups = calloc(plan->group_count + 1, sizeof *plan->groups);
    for (size_t i = 0; plan->groups && i < plan->group_count; i++)
        plan->groups[i] = take_integer(arguments);
    plan->input = take_integer(arguments);
    plan->size.ws_col = take_integer(arguments);
    plan->size.ws_row = take_integer(arguments);
    if (arguments->failed || !plan->groups || !plan->argv[0] || plan->input > INPUT_TERMINAL)
        arguments->failed = true;
}

void free_plan(struct plan *plan)
{
    free(plan->programs);
    free(plan->argv);
    free(plan->environment);
    free(plan->directories);
    free(plan->groups);
}

static void require_step(struct launch *launch, bool success, const char *step)
{
    if (success)
        return;
    launch->error = errno;
    launch->step = step;
    _exit(EXIT_CANNOT_RUN);
}

static bool chdir_first(char **directories)
{
    errno = ENOENT;
    while (*directories && chdir(*directories) != 0)
        directories++;
    return *directories;
}

/* Runs the first program that exists, or exits with a shell's codes, which callers expect. */
static _Noreturn void exec_first(const struct plan *plan)
{
    int error = ENOENT;
    for (char **program = plan->programs; *program; program++) {
        execve(*program, plan->argv, plan->environment);
        if (errno != ENOENT && errno != ENOTDIR)
            error = errno;
    }
    char message[512];
    int size = snprintf(message, sizeof message, "%.256s: %s\n", plan->argv[0], strerror(error));
    TEMP_FAILURE_RETRY(write(STDERR_FILENO, message, size));
    _exit(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

static int run_child(void *argument)
{
    struct launch *launch = argument;
    const struct plan *plan = launch->plan;
    for (int fd = 0; fd < 3; fd++)
        require_step(launch, dup2(launch->streams[fd], fd) == fd, "dup2");
    /* The others would close at exec, but until then they keep other children's pipes open. */
    close_range(3, ~0u, 0);
    require_step(launch, setsid() >= 0, "setsid");
    if (plan->input == INPUT_TERMINAL)
        require_step(launch, ioctl(STDIN_FILENO, TIOCSCTTY, 0) == 0, "terminal");

    /* libc's wrappers would change every thread of the agent too. */
    require_step(launch, syscall(SYS_setgroups, plan->group_count, plan->groups) == 0, "setgroups");
    require_step(launch, syscall(SYS_setgid, plan->gid) == 0, "setgid");
    require_step(launch, syscall(SYS_setuid, plan->uid) == 0, "setuid");
    require_step(launch, chdir_first(plan->directories), "chdir");

    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    exec_first(plan);
}

/* Opens a pipe that the user owns, since opening /dev/stdout checks the owner. */
static int open_pipe(const struct plan *plan, int fd, int ends[3], int streams[3])
{
    int pair[2];
    if (pipe2(pair, O_CLOEXEC) != 0)
        return errno;
    streams[fd] = pair[fd != STDIN_FILENO];
    ends[fd] = pair[fd == STDIN_FILENO];
    return error_of(fchown(streams[fd], plan->uid, plan->gid))
               ?: error_of(fcntl(ends[fd], F_SETFL, O_NONBLOCK));
}

static int open_pipes(const struct plan *plan, int ends[3], int streams[3])
{
    int error = plan->input == INPUT_PIPE
                    ? open_pipe(plan, STDIN_FILENO, ends, streams)
                    : error_of(streams[STDIN_FILENO] = open("/dev/null", O_RDONLY | O_CLOEXEC));
    error = error ?: open_pipe(plan, STDOUT_FILENO, ends, streams);
    return error ?: open_pipe(plan, STDERR_FILENO, ends, streams);
}

/* The kernel's defaults are those of a login, except that Backspace would erase one byte. */
static int set_modes(int terminal)
{
    struct termios modes;
    if (tcgetattr(terminal, &modes) != 0)
        return errno;
    modes.c_iflag |= IUTF8;
    return error_of(tcsetattr(terminal, TCSANOW, &modes));
}

static int open_terminal(const struct plan *plan, int ends[3], int streams[3])
{
    int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    int master = ends[STDIN_FILENO] = open("/dev/ptmx", flags | O_NONBLOCK);
    if (master < 0 || unlockpt(master) != 0 || ioctl(master, TIOCSWINSZ, &plan->size) != 0)
        return errno;
    int error = error_of(ends[STDOUT_FILENO] = fcntl(master, F_DUPFD_CLOEXEC, 0));
    for (int fd = 0; fd < 3; fd++)
        error = error ?: error_of(streams[fd] = ioctl(master, TIOCGPTPEER, flags));
    error = error ?: set_modes(streams[STDIN_FILENO]);
    return error ?: error_of(fchown(streams[STDIN_FILENO], plan->uid, TTY_GROUP));
}

/* Moving a process to a cgroup takes milliseconds, and starting it there none. Only clone3() can,
 * which libc does not wrap. The child has a new stack, so it cannot return from the system call. */
static int clone_child(struct clone_args *arguments, struct launch *launch)
{
    long result = SYS_clone3;
    __asm__ volatile("syscall; test %%rax, %%rax; jnz 1f; mov %[launch], %%rdi; call *%[run]; 1:"
                     : "+a"(result)
                     : "D"(arguments), "S"(sizeof *arguments), [launch] "d"(launch),
                       [run] "b"(run_child)
                     : "rcx", "r11", "cc", "memory");
    return result < 0 ? -result : 0;
}

static int start_child(struct launch *launch, int *cgroup, pid_t *pid)
{
    /* As in vfork: no page is copied, and only this thread waits for the exec. */
    _Alignas(16) char stack[CHILD_STACK_SIZE];
    int flags = CLONE_VM | CLONE_VFORK | CLONE_PARENT_SETTID;
    struct clone_args arguments = {
        .flags = flags | CLONE_INTO_CGROUP,
        .parent_tid = (uintptr_t)pid,
        .exit_signal = SIGCHLD,
        .stack = (uintptr_t)stack,
        .stack_size = sizeof stack,
        .cgroup = *cgroup,
    };
    if (*cgroup >= 0 && clone_child(&arguments, launch) == 0)
        return launch->error;
    close_and_reset(cgroup);
    return error_of(clone(run_child, stack + sizeof stack, flags | SIGCHLD, launch, pid))
               ?: launch->error;
}

int spawn(const struct plan *plan, int *cgroup, pid_t *pid, int ends[3], const char **failed_step)
{
    struct launch launch = {.plan = plan, .streams = {-1, -1, -1}, .step = ""};
    ends[0] = ends[1] = ends[2] = -1;
    launch.error = plan->input == INPUT_TERMINAL ? open_terminal(plan, ends, launch.streams)
                                                 : open_pipes(plan, ends, launch.streams);
    launch.error = launch.error ?: start_child(&launch, cgroup, pid);

    for (int fd = 0; fd < 3; fd++) {
        close_and_reset(&launch.streams[fd]);
        if (launch.error)
            close_and_reset(&ends[fd]);
    }
    *failed_step = launch.step;
    return launch.error;
}
