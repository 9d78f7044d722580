/* Stands in for boot.c and network.c, so that the agent runs in confined_agent.py's namespaces. */
#include "agent.h"

#include <grp.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sanitizer/asan_interface.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>

enum { ECHO_PORT = 7, STACK_FACTOR = 4, CHILD_STACK_SIZE = 64 << 10 };

void require(bool success, const char *what)
{
    if (!success) {
        perror(what);
        exit(1);
    }
}

void load_boot_modules(void)
{
}

/* No namespace confines this. */
void sync(void)
{
}

/* The sanitizer's frames are larger. The real stack is tried in a real guest. */
int __real_pthread_attr_setstacksize(pthread_attr_t *attributes, size_t size);
int __wrap_pthread_attr_setstacksize(pthread_attr_t *attributes, size_t size)
{
    return __real_pthread_attr_setstacksize(attributes, STACK_FACTOR * size);
}

/* A child never returns from its frames, so the sanitizer's marks would stay on our stack. */
int __real_clone(int (*run)(void *), void *top, int flags, void *argument, pid_t *pid);
int __wrap_clone(int (*run)(void *), void *top, int flags, void *argument, pid_t *pid)
{
    int result = __real_clone(run, top, flags, argument, pid);
    ASAN_UNPOISON_MEMORY_REGION((char *)top - CHILD_STACK_SIZE, CHILD_STACK_SIZE);
    return result;
}

/* Becomes the root of a user namespace, who may not set the clock or touch the host's settings. */
void enter_root_disk(void)
{
    int kinds = CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC;
    require(unshare(kinds) == 0 && write(STDOUT_FILENO, "\n", 1) == 1, "make namespaces");
    require(getchar() == '\n', "wait for the map of users");
    require(setgroups(0, NULL) == 0 && setgid(0) == 0 && setuid(0) == 0, "become root");
    require(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "end with the parent");
}

static void *echo(void *listener)
{
    for (int peer; (peer = accept4((intptr_t)listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        char data[4096];
        for (ssize_t size; (size = read(peer, data, sizeof data)) > 0;)
            send(peer, data, size, 0);
        close(peer);
    }
    return NULL;
}

/* Starts a server to dial, and returns the listener that the test made. */
int set_up_network(void)
{
    intptr_t fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(ECHO_PORT)};
    require(ioctl(fd, SIOCSIFFLAGS, &loopback) == 0 && bind(fd, &address, sizeof address) == 0 &&
                listen(fd, SOMAXCONN) == 0 && start_thread(echo, (void *)fd) == 0,
            "start the echo server");
    return atoi(getenv("LISTENER"));
}
