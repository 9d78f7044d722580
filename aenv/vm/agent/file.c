/* Calls on a connection's one open file.
 *
 * With no handle to wait for, the node can send open, read and close together. If the open fails,
 * the calls after it find no file and fail too. */
#include "agent.h"

#include <sys/stat.h>
#include <sys/xattr.h>

/* A file that cannot be opened counts as empty, as it does in a `read`. */
bool has_content(const char *path, struct bytes expected)
{
    int file = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    ssize_t count = 0;
    uint8_t chunk[4096];
    while (file >= 0 && (count = read(file, chunk, sizeof chunk)) > 0) {
        if ((size_t)count > expected.size || memcmp(chunk, expected.data, count) != 0)
            break;
        expected.data += count;
        expected.size -= count;
    }
    close_and_reset(&file);
    return count == 0 && expected.size == 0;
}

int call_open(struct connection *connection, struct reader *arguments)
{
    const char *path = take_string(arguments);
    int flags = take_integer(arguments);
    mode_t mode = take_integer(arguments);
    close_and_reset(&connection->file);
    if (!took_all(arguments))
        return EBADMSG;
    /* Non-blocking, so that a pipe or a device cannot keep the thread after the node has left. */
    flags |= O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    if (!(flags & (O_ACCMODE | O_CREAT | O_TRUNC)))
        return error_of(connection->file = open(path, flags));
    struct resolved_path at;
    int error = resolve_path(&at, path, !(flags & (O_NOFOLLOW | O_EXCL)));
    if (!error)
        error =
            error_of(connection->file = openat(at.folder, at.rest, flags | at.open_flags, mode));
    return release_path(&at, error);
}

/* Reads to the end or to the limit, whatever size the file claims: those in /proc claim none. */
int put_content(struct connection *connection, int file, int64_t limit)
{
    int error = 0;
    while (limit > 0 && !error) {
        uint8_t chunk[CHUNK_SIZE];
        ssize_t count = read(file, chunk, limit < CHUNK_SIZE ? limit : CHUNK_SIZE);
        if (count == 0)
            break;
        if (count < 0) {
            error = errno == EAGAIN ? wait_for(connection, file, POLLIN, -1) : errno;
            continue;
        }
        limit -= count;
        begin_item(&connection->out, 1);
        put_bytes(&connection->out, chunk, count);
        end_item(&connection->out);
        error = flush_if_full(connection);
    }
    return error;
}

int call_read(struct connection *connection, struct reader *arguments)
{
    int64_t offset = take_integer(arguments);
    int64_t limit = take_integer(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    int error = offset ? error_of(lseek(connection->file, offset, SEEK_SET)) : 0;
    return error ?: put_content(connection, connection->file, limit);
}

int call_write(struct connection *connection, struct reader *arguments)
{
    struct bytes data = take_bytes(arguments);
    return took_all(arguments) ? write_all(connection, connection->file, data) : EBADMSG;
}

int call_close(struct connection *connection, struct reader *arguments)
{
    if (!took_all(arguments))
        return EBADMSG;
    int error = error_of(close(connection->file));
    connection->file = -1;
    return error;
}

int call_fstat(struct connection *connection, struct reader *arguments)
{
    if (!took_all(arguments))
        return EBADMSG;
    struct stat status;
    if (fstat(connection->file, &status) != 0)
        return errno;
    char names[XATTR_LIST_MAX];
    ssize_t size = flistxattr(connection->file, names, sizeof names);
    begin_item(&connection->out, 3);
    put_integer(&connection->out, status.st_mode);
    put_integer(&connection->out, status.st_size);
    put_bytes(&connection->out, names, size < 0 ? 0 : size);
    end_item(&connection->out);
    return 0;
}

int call_fchown(struct connection *connection, struct reader *arguments)
{
    uid_t uid = take_integer(arguments);
    gid_t gid = take_integer(arguments);
    return took_all(arguments) ? error_of(fchown(connection->file, uid, gid)) : EBADMSG;
}

int call_fchmod(struct connection *connection, struct reader *arguments)
{
    mode_t mode = take_integer(arguments);
    return took_all(arguments) ? error_of(fchmod(connection->file, mode)) : EBADMSG;
}

int call_set_xattr(struct connection *connection, struct reader *arguments)
{
    const char *name = take_string(arguments);
    struct bytes value = take_bytes(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    return error_of(fsetxattr(connection->file, name, value.data, value.size, 0));
}

int call_remove_xattr(struct connection *connection, struct reader *arguments)
{
    const char *name = take_string(arguments);
    return took_all(arguments) ? error_of(fremovexattr(connection->file, name)) : EBADMSG;
}
