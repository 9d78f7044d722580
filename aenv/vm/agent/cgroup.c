#include "cgroup.h"

#include <dirent.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>

#define PARENT "/sys/fs/cgroup/aenv"

enum { PATH_SIZE = 64, MAX_DEPTH = 16, WAIT_MS = 5000 };
enum { OPEN_FOLDER = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC };

static const char *path_of(char path[PATH_SIZE], uint64_t number, const char *file)
{
    snprintf(path, PATH_SIZE, PARENT "/%" PRIu64 "%s", number, file);
    return path;
}

static int set(const char *path, const char *value)
{
    int fd = open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC);
    int error = error_of(fd) ?: error_of(write(fd, value, strlen(value)));
    close_and_reset(&fd);
    return error;
}

/* Gives up in the end, since a process can be stuck in the kernel. */
static void await_event(const char *path, const char *line)
{
    char events[128];
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    for (ssize_t size; (size = pread(fd, events, sizeof events, 0)) > 0;)
        if (memmem(events, size, line, strlen(line)) ||
            poll(&(struct pollfd){fd, POLLPRI, 0}, 1, WAIT_MS) <= 0)
            break;
    close_and_reset(&fd);
}

typedef void cgroup_visitor(int parent, const char *name, int signal);

/* Visits the cgroups that a command has made below its own, deepest first, and then that. */
static void visit_all(int parent, const char *name, int depth, cgroup_visitor *visit, int signal)
{
    int fd = depth < MAX_DEPTH ? openat(parent, name, OPEN_FOLDER) : -1;
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (entry->d_type == DT_DIR && strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
            visit_all(fd, entry->d_name, depth + 1, visit, signal);
    if (folder)
        closedir(folder);
    else
        close_and_reset(&fd);
    visit(parent, name, signal);
}

static void signal_members(int parent, const char *name, int signal)
{
    int folder = openat(parent, name, OPEN_FOLDER);
    int fd = openat(folder, "cgroup.procs", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    FILE *members = fd < 0 ? NULL : fdopen(fd, "r");
    for (pid_t pid; members && fscanf(members, "%d", &pid) == 1;)
        if (pid > 0)
            kill(pid, signal);
    if (members)
        fclose(members);
    else
        close_and_reset(&fd);
    close_and_reset(&folder);
}

static void remove_one(int parent, const char *name, int signal)
{
    (void)signal;
    unlinkat(parent, name, AT_REMOVEDIR);
}

int cgroup_open(uint64_t number)
{
    char path[PATH_SIZE];
    int fd = open(path_of(path, number, ""), OPEN_FOLDER);
    if (fd >= 0)
        return fd;
    mkdir(PARENT, 0755); /* systemd removes it when it finds it empty */
    mkdir(path, 0755);
    return open(path, OPEN_FOLDER);
}

bool cgroup_is_idle(uint64_t number)
{
    static const uint8_t IDLE[] = "populated 0\nfrozen 0\n";
    char path[PATH_SIZE];
    path_of(path, number, "/cgroup.events");
    return has_content(path, (struct bytes){IDLE, sizeof IDLE - 1});
}

bool cgroup_remove(uint64_t number)
{
    char path[PATH_SIZE];
    return rmdir(path_of(path, number, "")) == 0 || errno != EBUSY;
}

int cgroup_kill(uint64_t number)
{
    char path[PATH_SIZE];
    return set(path_of(path, number, "/cgroup.kill"), "1");
}

int cgroup_signal(uint64_t number, int signal)
{
    char path[PATH_SIZE];
    int error = signal == SIGKILL ? cgroup_kill(number)
                                  : set(path_of(path, number, "/cgroup.freeze"), "1");
    if (error)
        return error;
    if (signal == SIGKILL) {
        await_event(path_of(path, number, "/cgroup.events"), "populated 0");
        visit_all(AT_FDCWD, path_of(path, number, ""), 0, remove_one, 0);
        return 0;
    }
    /* While they are frozen, none can fork, or exit and leave its pid to another. */
    await_event(path_of(path, number, "/cgroup.events"), "frozen 1");
    visit_all(AT_FDCWD, path_of(path, number, ""), 0, signal_members, signal);
    set(path_of(path, number, "/cgroup.freeze"), "0");
    return 0;
}

void cgroup_freeze_all(void)
{
    if (set(PARENT "/cgroup.freeze", "1") == 0)
        await_event(PARENT "/cgroup.events", "frozen 1");
}

void cgroup_thaw_all(void)
{
    set(PARENT "/cgroup.freeze", "0");
}
