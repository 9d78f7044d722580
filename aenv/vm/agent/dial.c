/* Turns a connection into a plain byte stream to a port in the guest's own network namespace. */
#include "agent.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

enum { HALF_CLOSED_PROBE_SECONDS = 30 };

struct flow {
    int from, to;
    bool ended;
    size_t start, end; /* the part of `data` that is still to be sent */
    uint8_t data[CHUNK_SIZE];
};

static int connect_to(struct connection *connection, const char *host, uint16_t port,
                      int timeout_ms, int *result)
{
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons(port)};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    bool is_v4 = inet_pton(AF_INET, host, &v4.sin_addr) == 1;
    if (!is_v4 && inet_pton(AF_INET6, host, &v6.sin6_addr) != 1)
        return EINVAL;
    int fd = socket(is_v4 ? AF_INET : AF_INET6, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    int error = error_of(is_v4 ? connect(fd, &v4, sizeof v4) : connect(fd, &v6, sizeof v6));
    if (error == EINPROGRESS && (error = wait_for(connection, fd, POLLOUT, timeout_ms)) == 0)
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error)
        close(fd);
    else
        *result = fd;
    return error;
}

static bool has_pending(const struct flow *flow)
{
    return flow->start < flow->end;
}

/* Moves what can be moved without waiting. Bytes for a peer that has gone are dropped, so that
 * what it said before it went still gets through the other way. */
static void advance(struct flow *flow)
{
    if (!has_pending(flow)) {
        ssize_t count = recv(flow->from, flow->data, sizeof flow->data, MSG_DONTWAIT);
        if (count < 0 && errno == EAGAIN)
            return;
        if (count <= 0) {
            flow->ended = true;
            shutdown(flow->to, SHUT_WR);
            return;
        }
        flow->start = 0;
        flow->end = count;
    }
    ssize_t count = send(flow->to, flow->data + flow->start, flow->end - flow->start,
                         MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count >= 0)
        flow->start += count;
    else if (errno != EAGAIN)
        flow->start = flow->end;
}

static struct pollfd poll_for(const struct flow *flow)
{
    if (flow->ended)
        return (struct pollfd){.fd = -1};
    return has_pending(flow) ? (struct pollfd){flow->to, POLLOUT, 0}
                            : (struct pollfd){flow->from, POLLIN, 0};
}

static void relay(struct connection *connection, int server)
{
    struct flow inward, outward; /* no initialiser, which would touch every page of `data` */
    inward.from = outward.to = connection->socket;
    inward.to = outward.from = server;
    inward.ended = outward.ended = false;
    inward.start = inward.end = outward.start = outward.end = 0;

    while (!inward.ended || !outward.ended) {
        /* Once our side is shut, a hang-up is just the node's orderly end, with data before it. */
        struct pollfd node = {.fd = outward.ended ? -1 : connection->socket};
        struct pollfd fds[] = {poll_for(&inward), poll_for(&outward), node};
        if (TEMP_FAILURE_RETRY(poll(fds, COUNT(fds), -1)) < 0 || fds[2].revents)
            return;
        if (fds[0].revents) {
            advance(&inward);
            if (inward.ended)
                probe_peer(connection, HALF_CLOSED_PROBE_SECONDS);
        }
        if (fds[1].revents)
            advance(&outward);
    }
}

int call_dial(struct connection *connection, struct reader *arguments)
{
    char **hosts = take_strings(arguments);
    uint16_t port = take_integer(arguments);
    int timeout_ms = take_integer(arguments);
    int server = -1, error = EBADMSG;
    if (took_all(arguments))
        for (char **host = hosts; *host && error; host++)
            error = connect_to(connection, *host, port, timeout_ms, &server);
    free(hosts);
    if (error)
        return error;

    put_status(&connection->out, 0, "");
    if (flush(connection) == 0)
        relay(connection, server);
    close(server);
    connection->finished = true;
    return 0;
}
