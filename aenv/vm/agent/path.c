/* Resolves the path of a call that changes files, without trusting its symbolic links.
 *
 * The agent is root, and a guest's user can leave a link wherever the node will next write. So
 * past a link that a user may have put there, a thread has only that user's rights. */
#include "agent.h"

#include <sys/fsuid.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <linux/magic.h>

enum { MAX_LINKS = 40, NOBODY = 65534 };

static _Thread_local bool trusts_links;

/* For a thread that is confined to a volume, where its caller may change anything. */
void trust_links(bool trust)
{
    trusts_links = trust;
}

/* Whether a link is in /proc, where its text may not be a path. */
static bool is_in_proc(int link)
{
    struct statfs status;
    return fstatfs(link, &status) == 0 && status.f_type == PROC_SUPER_MAGIC;
}

/* Returns who may have put a link there. A folder's writers can rename root's links in it. */
static struct stat link_creator(struct stat link, int folder)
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

/* Replaces a link's name in the path with its target. `after` is the rest of the path. */
static int splice_link(struct resolved_path *at, int link, const char *after)
{
    char target[PATH_MAX];
    ssize_t size = readlinkat(link, "", target, sizeof target);
    if (size < 0)
        return errno;
    if (size + strlen(after) >= sizeof target)
        return ENAMETOOLONG;
    strcpy(target + size, after);
    at->rest = strcpy(at->path, target);
    return 0;
}

static int enter(struct resolved_path *at, int folder, const char *rest)
{
    close_and_reset(&at->folder);
    at->folder = folder;
    at->rest = rest + strspn(rest, "/");
    at->rest = *at->rest ? at->rest : ".";
    return error_of(folder);
}

/* Opens the first `length` bytes of `at->rest`, without following a link. */
static int open_next(const struct resolved_path *at, size_t length)
{
    char name[PATH_MAX];
    *(char *)mempcpy(name, at->rest, length) = '\0';
    return openat(at->folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
}

/* Takes a user's rights. Past the links of two users, as in a rename, neither's will do. */
static void act_as(uid_t uid, gid_t gid)
{
    uid_t before = setfsuid(0);
    bool is_second_user = before != 0 && before != uid;
    setfsgid(is_second_user ? NOBODY : gid);
    setfsuid(is_second_user ? NOBODY : uid);
}

int resolve_path(struct resolved_path *at, const char *path, bool follow_last)
{
    at->folder = AT_FDCWD;
    at->open_flags = O_NOFOLLOW;
    if (strlen(path) >= sizeof at->path)
        return ENAMETOOLONG;
    at->rest = strcpy(at->path, path);
    if (trusts_links) {
        at->open_flags = 0;
        return 0;
    }

    for (int links = 0, error = 0;;) {
        if (!error && *at->rest == '/')
            error = enter(at, open("/", O_PATH | O_CLOEXEC), at->rest);
        const char *after = strchrnul(at->rest, '/');
        bool is_last = !after[strspn(after, "/")];
        if (error || (is_last && !follow_last))
            return error;

        int next = open_next(at, after - at->rest);
        struct stat status;
        error = error_of(next) ?: error_of(fstat(next, &status));
        bool is_link = !error && S_ISLNK(status.st_mode);
        if (!error && !is_link && !is_last) {
            error = enter(at, next, after);
            continue;
        }
        if (is_link)
            status = link_creator(status, at->folder);
        bool is_spliced = is_link && status.st_uid == 0 && !is_in_proc(next);
        if (is_spliced)
            error = ++links > MAX_LINKS ? ELOOP : splice_link(at, next, after);
        close_and_reset(&next);
        if (is_spliced)
            continue;
        if (is_link) { /* The kernel resolves the rest. */
            at->open_flags = 0;
            if (status.st_uid != 0)
                act_as(status.st_uid, status.st_gid);
        }
        return is_last && error == ENOENT ? 0 : error;
    }
}

int release_path(struct resolved_path *at, int error)
{
    close_and_reset(&at->folder);
    setfsuid(0);
    setfsgid(0);
    return error;
}
