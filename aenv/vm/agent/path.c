/* Where a call that changes a path acts.
 *
 * The agent is root, and a guest's user can leave a link wherever the node will next write. So
 * past a link that a user may have put there, a thread has only that user's rights. */
#include "agent.h"

#include <sys/fsuid.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <linux/magic.h>

enum { MAX_LINKS = 40, NOBODY = 65534 };

/* The text of a link in /proc may name no path. */
static bool is_in_proc(int link)
{
    struct statfs status;
    return fstatfs(link, &status) == 0 && status.f_type == PROC_SUPER_MAGIC;
}

/* Who may have put a link there. Whoever can write to a folder can rename root's links in it. */
static struct stat planter_of(struct stat link, int folder)
{
    struct stat parent, nobody = {.st_uid = NOBODY, .st_gid = NOBODY};
    if (link.st_uid != 0)
        return link;
    if (fstatat(folder, "", &parent, AT_EMPTY_PATH) != 0)
        return nobody;
    if (parent.st_uid != 0)
        return parent;
    bool is_shared = parent.st_mode & S_IWOTH || (parent.st_mode & S_IWGRP && parent.st_gid != 0);
    return is_shared && !(parent.st_mode & S_ISVTX) ? nobody : link;
}

/* Puts the link's text in the place of its name, which `after` follows. */
static int splice_link(struct place *place, int link, const char *after)
{
    char target[PATH_MAX];
    ssize_t size = readlinkat(link, "", target, sizeof target);
    if (size < 0)
        return errno;
    if (size + strlen(after) >= sizeof target)
        return ENAMETOOLONG;
    strcpy(target + size, after);
    place->rest = strcpy(place->path, target);
    return 0;
}

static int enter(struct place *place, int folder, const char *rest)
{
    close_and_forget(&place->folder);
    place->folder = folder;
    place->rest = rest + strspn(rest, "/");
    place->rest = *place->rest ? place->rest : ".";
    return error_of(folder);
}

int find_place(struct place *place, const char *path, bool follow_last)
{
    place->folder = AT_FDCWD;
    place->open_flags = O_NOFOLLOW;
    if (strlen(path) >= sizeof place->path)
        return ENAMETOOLONG;
    place->rest = strcpy(place->path, path);

    for (int links = 0, error = 0;;) {
        if (!error && *place->rest == '/')
            error = enter(place, open("/", O_PATH | O_CLOEXEC), place->rest);
        char *after = strchrnul(place->rest, '/'), separator = *after;
        bool is_last = !after[strspn(after, "/")];
        if (error || (is_last && !follow_last))
            return error;

        *after = '\0';
        int next = openat(place->folder, place->rest, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        *after = separator;
        struct stat status;
        error = error_of(next) ?: error_of(fstat(next, &status));
        bool is_link = !error && S_ISLNK(status.st_mode);
        if (!error && !is_link && !is_last) {
            error = enter(place, next, after);
            continue;
        }
        if (is_link)
            status = planter_of(status, place->folder);
        bool is_spliced = is_link && status.st_uid == 0 && !is_in_proc(next);
        if (is_spliced)
            error = ++links > MAX_LINKS ? ELOOP : splice_link(place, next, after);
        close_and_forget(&next);
        if (is_spliced)
            continue;
        if (is_link) { /* The kernel resolves the rest. */
            place->open_flags = 0;
            if (status.st_uid != 0) {
                setfsgid(status.st_gid);
                setfsuid(status.st_uid);
            }
        }
        return is_last && error == ENOENT ? 0 : error;
    }
}

int leave_place(struct place *place, int error)
{
    close_and_forget(&place->folder);
    setfsuid(0);
    setfsgid(0);
    return error;
}
