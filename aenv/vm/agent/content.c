/* Calls that copy files in and out with their attributes. They trust links, so they are meant for
 * a connection that has entered a volume. */
#include "agent.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/stat.h>

enum { MAX_EXPORT_DEPTH = 512 }; /* each level holds a directory's buffer */
enum { OPEN_CHILD = O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC };

/* An id or a mode of -1 is left as it is, and so is a time of UTIME_OMIT. */
struct attributes {
    uid_t uid;
    gid_t gid;
    int64_t mode;
    struct timespec times[2];
};

static struct attributes take_attributes(struct reader *arguments)
{
    struct attributes attributes = {.times[0].tv_nsec = UTIME_OMIT};
    attributes.uid = take_integer(arguments);
    attributes.gid = take_integer(arguments);
    attributes.mode = take_integer(arguments);
    attributes.times[1].tv_sec = take_integer(arguments);
    attributes.times[1].tv_nsec = take_integer(arguments);
    return attributes;
}

static void put_description(struct buffer *out, const char *name, const struct stat *status,
                            int folder, const char *path)
{
    char target[PATH_MAX];
    ssize_t size = S_ISLNK(status->st_mode) ? readlinkat(folder, path, target, sizeof target) : 0;
    const int64_t numbers[] = {
        status->st_mode, status->st_size, status->st_uid, status->st_gid,
        status->st_ino, status->st_nlink,
        status->st_atim.tv_sec, status->st_atim.tv_nsec,
        status->st_mtim.tv_sec, status->st_mtim.tv_nsec,
        status->st_ctim.tv_sec, status->st_ctim.tv_nsec,
    };
    begin_item(out, COUNT(numbers) + 2);
    put_string(out, name);
    put_bytes(out, target, size < 0 ? 0 : size);
    for (size_t i = 0; i < COUNT(numbers); i++)
        put_integer(out, numbers[i]);
    end_item(out);
}

int call_describe(struct connection *connection, struct reader *arguments)
{
    const char *path = take_string(arguments);
    int flags = take_boolean(arguments) ? 0 : AT_SYMLINK_NOFOLLOW;
    if (!took_all(arguments))
        return EBADMSG;
    struct stat status;
    if (fstatat(AT_FDCWD, path, &status, flags) != 0)
        return errno;
    put_description(&connection->out, "", &status, AT_FDCWD, path);
    return 0;
}

struct export {
    struct connection *connection;
    bool with_content;
    char name[PATH_MAX]; /* of the present child, from the tree's top */
};

static int export_children(struct export *export, int folder, int64_t depth);

static int export_child(struct export *export, int folder, const char *child, int64_t depth)
{
    struct connection *connection = export->connection;
    struct stat status;
    int fd = -1, error = error_of(fstatat(folder, child, &status, AT_SYMLINK_NOFOLLOW));
    if (!error && (S_ISDIR(status.st_mode) ? depth > 1
                                           : S_ISREG(status.st_mode) && export->with_content)) {
        /* It may have been replaced meanwhile, so describe what was opened. */
        error = error_of(fd = openat(folder, child, OPEN_CHILD)) ?: error_of(fstat(fd, &status));
    }
    if (!error) {
        put_description(&connection->out, export->name, &status, folder, child);
        error = flush_if_full(connection);
    }
    if (!error && fd >= 0 && S_ISDIR(status.st_mode) && depth > 1)
        return export_children(export, fd, depth - 1);
    if (!error && fd >= 0 && S_ISREG(status.st_mode) && export->with_content)
        error = put_content(connection, fd, status.st_size);
    close_and_reset(&fd);
    return error == ENOENT ? 0 : error; /* the guest goes on running */
}

/* Closes `folder`. Unlike walk(), it does not sort, so a directory of any size takes no memory. */
static int export_children(struct export *export, int folder, int64_t depth)
{
    DIR *directory = fdopendir(folder);
    if (!directory) {
        int error = errno;
        close(folder);
        return error;
    }
    size_t length = strlen(export->name), room = sizeof export->name - length;
    int error = 0;
    while (!error) {
        errno = 0;
        struct dirent *child = readdir(directory);
        if (!child) {
            error = errno;
            break;
        }
        if (!is_child(child))
            continue;
        size_t size = snprintf(export->name + length, room, "/%s", child->d_name);
        error = size < room ? export_child(export, folder, child->d_name, depth) : ENAMETOOLONG;
    }
    closedir(directory);
    return error;
}

int call_export(struct connection *connection, struct reader *arguments)
{
    const char *path = take_string(arguments);
    int64_t depth = take_integer(arguments);
    struct export export = {.connection = connection, .with_content = take_boolean(arguments)};
    if (!took_all(arguments))
        return EBADMSG;
    if (depth < 1 || depth > MAX_EXPORT_DEPTH)
        return EINVAL;
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return error_of(folder) ?: export_children(&export, folder, depth);
}

int call_set_attributes(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    const char *path = take_string(arguments);
    int flags = take_boolean(arguments) ? 0 : AT_SYMLINK_NOFOLLOW;
    struct attributes wanted = take_attributes(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    int error = error_of(fchownat(AT_FDCWD, path, wanted.uid, wanted.gid, flags));
    if (!error && wanted.mode >= 0)
        error = error_of(chmod(path, wanted.mode));
    return error ?: error_of(utimensat(AT_FDCWD, path, wanted.times, flags));
}

/* Gives a file the name `path` in one step. What has that name goes, if `replace` allows it. */
static int link_as(int file, const char *source, const char *path, bool replace)
{
    int error = error_of(linkat(file, source, AT_FDCWD, path, AT_EMPTY_PATH));
    if (error != EEXIST || !replace)
        return error;
    char draft[PATH_MAX];
    uint64_t random = 0;
    const char *slash = strrchr(path, '/');
    int folder_length = slash ? slash + 1 - path : 0;
    if (getrandom(&random, sizeof random, GRND_NONBLOCK) < 0)
        return errno;
    size_t size = snprintf(draft, sizeof draft, "%.*s.aenv-%" PRIx64, folder_length, path, random);
    if (size >= sizeof draft)
        return ENAMETOOLONG;
    if (linkat(file, source, AT_FDCWD, draft, AT_EMPTY_PATH) != 0)
        return errno;
    error = error_of(rename(draft, path));
    unlink(draft); /* it also stays if both names were of one file */
    return error;
}

int call_link(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    const char *source = take_string(arguments);
    const char *path = take_string(arguments);
    return took_all(arguments) ? link_as(AT_FDCWD, source, path, true) : EBADMSG;
}

/* Names the open file, which O_TMPFILE made. Its size shows whether every write succeeded, so the
 * node need not wait for their replies. */
int call_link_file(struct connection *connection, struct reader *arguments)
{
    const char *path = take_string(arguments);
    int64_t size = take_integer(arguments);
    bool replace = take_boolean(arguments);
    struct attributes wanted = take_attributes(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    int file = connection->file;
    struct stat status;
    int error = error_of(fstat(file, &status)) ?: status.st_size == size ? 0 : ECANCELED;
    error = error ?: error_of(fchown(file, wanted.uid, wanted.gid));
    if (!error && wanted.mode >= 0)
        error = error_of(fchmod(file, wanted.mode));
    error = error ?: error_of(futimens(file, wanted.times));
    return error ?: link_as(file, "", path, replace);
}
