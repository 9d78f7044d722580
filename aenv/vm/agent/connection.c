/* Moves frames over a connection, and waits in ways that end when the node hangs up.
 *
 * Replies are sent only when the agent is about to wait or its buffer is full, so the replies to
 * requests that came together leave together. */
#include "agent.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

enum { MAX_REQUEST_SIZE = 4 << 20, MIN_RECEIVE_SIZE = 4096 };
enum { FLUSH_SIZE = 192 << 10, MAX_IDLE_BUFFER_SIZE = 1 << 20 };
enum { MAX_UNANSWERED_PROBES = 127 };

int flush(struct connection *connection)
{
    struct buffer *out = &connection->out;
    connection->finished |= out->failed;
    for (size_t sent = 0; sent < out->size && !connection->finished;) {
        ssize_t count = send(connection->socket, out->data + sent, out->size - sent, MSG_NOSIGNAL);
        if (count >= 0)
            sent += count;
        else if (errno != EINTR)
            connection->finished = true;
    }
    out->size = 0;
    return connection->finished ? ECONNRESET : 0;
}

int flush_if_full(struct connection *connection)
{
    return connection->out.size >= FLUSH_SIZE || connection->out.failed ? flush(connection) : 0;
}

static void shrink_if_empty(struct buffer *buffer)
{
    if (buffer->size == 0 && buffer->capacity > MAX_IDLE_BUFFER_SIZE)
        buffer_free(buffer);
}

/* Makes sure that `in` holds `size` bytes that have not been served. */
static bool fill(struct connection *connection, size_t size)
{
    struct buffer *in = &connection->in;
    if (in->size - connection->consumed >= size)
        return true;
    if (flush(connection) != 0)
        return false;
    if (connection->consumed) {
        in->size -= connection->consumed;
        memmove(in->data, in->data + connection->consumed, in->size);
        connection->consumed = 0;
    }
    shrink_if_empty(in);
    shrink_if_empty(&connection->out);
    /* Calls on a volume come by the hundred, and each receive costs a send of the replies. */
    size_t least = connection->outer_root >= 0 ? CHUNK_SIZE : MIN_RECEIVE_SIZE;
    if (!buffer_reserve(in, (size > least ? size : least) - in->size))
        return false;
    while (in->size < size) {
        ssize_t count = recv(connection->socket, in->data + in->size, in->capacity - in->size, 0);
        if (count > 0)
            in->size += count;
        else if (count == 0 || errno != EINTR)
            return false;
    }
    return true;
}

/* Receives a request. It points into `in`, and is valid until the next one. */
bool receive_request(struct connection *connection, struct reader *request)
{
    uint32_t prefix;
    if (connection->finished || !fill(connection, sizeof prefix))
        return false;
    memcpy(&prefix, connection->in.data + connection->consumed, sizeof prefix);
    size_t size = ntohl(prefix);
    if (size > MAX_REQUEST_SIZE || !fill(connection, sizeof prefix + size))
        return false;
    connection->consumed += sizeof prefix;
    *request = (struct reader){.next = connection->in.data + connection->consumed, .left = size};
    connection->consumed += size;
    return true;
}

int wait_for(struct connection *connection, int fd, short events, int timeout_ms)
{
    struct pollfd both[] = {{connection->socket, POLLRDHUP, 0}, {fd, events, 0}};
    if (flush(connection) != 0)
        return ECONNRESET;
    int ready = TEMP_FAILURE_RETRY(poll(both, COUNT(both), timeout_ms));
    if (ready <= 0)
        return ready == 0 ? ETIMEDOUT : errno;
    if (both[0].revents)
        return ECONNRESET;
    /* A terminal whose other side has gone stays full for ever. */
    return events == POLLOUT && both[1].revents == POLLHUP ? EPIPE : 0;
}

int write_all(struct connection *connection, int fd, struct bytes bytes)
{
    int error = 0;
    while (bytes.size && !error) {
        ssize_t count = write(fd, bytes.data, bytes.size);
        if (count > 0) {
            bytes.data += count;
            bytes.size -= count;
        } else if (count == 0) {
            error = EIO;
        } else {
            error = errno == EAGAIN ? wait_for(connection, fd, POLLOUT, -1) : errno;
        }
    }
    return error;
}

/* Sets TCP keepalive, for the rare wait that must end even if the node's reset was lost. A node
 * that has forgotten the connection answers a probe with another reset. */
void probe_peer(struct connection *connection, int interval_seconds)
{
    int fd = connection->socket;
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){interval_seconds > 0}, sizeof(int));
    if (interval_seconds == 0)
        return;
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &interval_seconds, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &interval_seconds, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){MAX_UNANSWERED_PROBES}, sizeof(int));
}
