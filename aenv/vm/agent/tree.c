/* Calls on paths: describe, list, make, rename and remove. */
#include "agent.h"

#include <dirent.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/xattr.h>

enum { MAX_XATTRS = 512, MAX_XATTR_SIZE = 4096, MAX_REMOVE_DEPTH = 2048 };

static bool has_prefix(const char *string, const char *prefix)
{
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

/* Puts alternating names and values. A value is nil if it is too large or was just removed. */
static void put_xattrs(struct buffer *out, const char *path, const char *prefix)
{
    char names[XATTR_LIST_MAX];
    const char *chosen[MAX_XATTRS];
    size_t count = 0;
    /* Asking for the size first spares the kernel a large buffer, and most files have none. */
    ssize_t size = listxattr(path, NULL, 0) > 0 ? listxattr(path, names, sizeof names) : 0;
    for (ssize_t at = 0; at < size && count < MAX_XATTRS; at += strlen(names + at) + 1)
        if (has_prefix(names + at, prefix))
            chosen[count++] = names + at;

    put_array(out, 2 * count);
    for (size_t i = 0; i < count; i++) {
        char value[MAX_XATTR_SIZE];
        ssize_t value_size = getxattr(path, chosen[i], value, sizeof value);
        put_string(out, chosen[i] + strlen(prefix));
        if (value_size < 0)
            put_nil(out);
        else
            put_bytes(out, value, value_size);
    }
}

/* Puts the mode and full path of a link's target, or 0 and the link's text if it is dangling. */
static void put_target(struct buffer *out, const char *path)
{
    char target[PATH_MAX];
    struct stat status;
    put_integer(out, stat(path, &status) == 0 ? status.st_mode : 0);
    ssize_t size =
        realpath(path, target) ? (ssize_t)strlen(target) : readlink(path, target, sizeof target);
    put_bytes(out, target, size < 0 ? 0 : size);
}

/* Puts one value: the entry, or nil on failure. */
int put_entry(struct buffer *out, const char *path, const char *xattr_prefix)
{
    struct stat status;
    int error = error_of(lstat(path, &status));
    if (error) {
        put_nil(out);
        return error;
    }
    put_array(out, 9);
    put_integer(out, status.st_mode);
    put_integer(out, status.st_size);
    put_integer(out, status.st_uid);
    put_integer(out, status.st_gid);
    put_integer(out, status.st_mtim.tv_sec);
    put_integer(out, status.st_mtim.tv_nsec);
    if (S_ISLNK(status.st_mode)) {
        put_target(out, path);
    } else {
        put_integer(out, status.st_mode);
        put_string(out, "");
    }
    put_xattrs(out, path, xattr_prefix);
    return 0;
}

int is_child(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int visit_child(char *path, const struct dirent *child, int64_t depth, visitor *visit,
                       void *context)
{
    size_t length = strlen(path);
    if (length + 1 + strlen(child->d_name) >= PATH_MAX)
        return ENAMETOOLONG;
    path[length] = '/';
    strcpy(path + length + 1, child->d_name);

    struct stat status;
    bool is_directory = child->d_type == DT_UNKNOWN
                            ? lstat(path, &status) == 0 && S_ISDIR(status.st_mode)
                            : child->d_type == DT_DIR;
    int error = visit(context, path, is_directory);
    if (!error && is_directory && depth > 1)
        error = walk(path, depth - 1, visit, context);
    path[length] = '\0';
    /* The guest goes on running, so a child may vanish under us. */
    return error == ENOENT || error == ENOTDIR || error == EACCES ? 0 : error;
}

/* Visits what is below `path`, depth first and by name, following no link but `path` itself. */
int walk(char path[PATH_MAX], int64_t depth, visitor *visit, void *context)
{
    struct dirent **children;
    int count = scandir(path, &children, is_child, alphasort);
    if (count < 0)
        return errno;
    int error = 0;
    for (int i = 0; i < count; i++) {
        error = error ?: visit_child(path, children[i], depth, visit, context);
        free(children[i]);
    }
    free(children);
    return error;
}

int call_stat(struct connection *connection, struct reader *arguments)
{
    const char *path = take_string(arguments);
    const char *xattr_prefix = take_string(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    begin_item(&connection->out, 1);
    int error = put_entry(&connection->out, path, xattr_prefix);
    end_item(&connection->out);
    return error;
}

struct listing {
    struct connection *connection;
    size_t root_length;
    const char *xattr_prefix;
};

static int list_one(void *context, const char *path, bool is_directory)
{
    (void)is_directory;
    struct listing *listing = context;
    struct buffer *out = &listing->connection->out;
    begin_item(out, 2);
    put_string(out, path + listing->root_length + 1);
    put_entry(out, path, listing->xattr_prefix);
    end_item(out);
    return flush_if_full(listing->connection);
}

int call_list(struct connection *connection, struct reader *arguments)
{
    const char *root = take_string(arguments);
    int64_t depth = take_integer(arguments);
    struct listing listing = {connection, strlen(root), take_string(arguments)};
    if (!took_all(arguments))
        return EBADMSG;
    char path[PATH_MAX];
    if (listing.root_length >= sizeof path)
        return ENAMETOOLONG;
    return walk(strcpy(path, root), depth, list_one, &listing);
}

int call_mkdir(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    const char *path = take_string(arguments);
    mode_t mode = take_integer(arguments);
    uid_t uid = take_integer(arguments);
    gid_t gid = take_integer(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct resolved_path at;
    int error = resolve_path(&at, path, false) ?: error_of(mkdirat(at.folder, at.rest, mode));
    /* Some file systems have no owners to set. */
    if (!error && fchownat(at.folder, at.rest, uid, gid, AT_SYMLINK_NOFOLLOW) && errno != EPERM)
        error = errno;
    return release_path(&at, error);
}

int call_symlink(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    const char *target = take_string(arguments);
    const char *path = take_string(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct resolved_path at;
    int error = resolve_path(&at, path, false) ?: error_of(symlinkat(target, at.folder, at.rest));
    return release_path(&at, error);
}

int call_rename(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    const char *source = take_string(arguments);
    const char *destination = take_string(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct resolved_path from, to = {.folder = -1};
    int error = resolve_path(&from, source, false) ?: resolve_path(&to, destination, false);
    error = error ?: error_of(renameat(from.folder, from.rest, to.folder, to.rest));
    return release_path(&from, release_path(&to, error));
}

/* Removes a tree, by descriptor so that a directory swapped for a link cannot redirect it. */
static int remove_at(int parent, const char *name, int depth)
{
    if (unlinkat(parent, name, 0) == 0)
        return 0;
    if (errno != EISDIR)
        return errno;
    if (depth == MAX_REMOVE_DEPTH)
        return ELOOP;
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *directory = fd < 0 ? NULL : fdopendir(fd);
    if (!directory) {
        int error = errno;
        close_and_reset(&fd);
        return error;
    }
    int error = 0;
    for (struct dirent *child; (!error || error == ENOENT) && (child = readdir(directory));)
        if (is_child(child))
            error = remove_at(fd, child->d_name, depth + 1);
    closedir(directory);
    return error && error != ENOENT ? error : error_of(unlinkat(parent, name, AT_REMOVEDIR));
}

int call_remove(struct connection *connection, struct reader *arguments)
{
    (void)connection;
    const char *path = take_string(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct resolved_path at;
    return release_path(&at, resolve_path(&at, path, false) ?: remove_at(at.folder, at.rest, 0));
}
