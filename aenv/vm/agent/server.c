/* A pool of threads, each of which accepts a connection and serves it to its end.
 *
 * A few are kept waiting, so that the first call after a restore starts none, and so that the
 * agent still answers when the guest has used up its processes. */
#include "agent.h"

#include <sys/socket.h>

enum { MAX_THREADS = 2048, MAX_IDLE_THREADS = 4, THREAD_STACK_SIZE = 1 << 20 };
enum { ACCEPT_RETRY_US = 50000 };

int start_thread(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK_SIZE);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    int error = pthread_create(&thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return error;
}

static void *accept_and_serve(void *argument);

static int add_thread(struct agent *agent)
{
    int error = agent->threads < MAX_THREADS ? start_thread(accept_and_serve, agent) : EAGAIN;
    if (!error) {
        agent->threads++;
        agent->idle_threads++;
    }
    return error;
}

static void register_connection(struct connection *connection)
{
    struct agent *agent = connection->agent;
    pthread_mutex_lock(&agent->lock);
    connection->older = agent->connections;
    agent->connections = connection;
    if (--agent->idle_threads == 0)
        add_thread(agent); /* failing that, new connections wait in the backlog */
    pthread_mutex_unlock(&agent->lock);
}

/* Returns whether the thread is still needed. One that is stuck in a volume is not fit. */
static bool unregister_connection(struct connection *connection, bool is_fit)
{
    struct agent *agent = connection->agent;
    pthread_mutex_lock(&agent->lock);
    struct connection **link = &agent->connections;
    while (*link != connection)
        link = &(*link)->older;
    *link = connection->older;
    bool needed = agent->idle_threads < MAX_IDLE_THREADS && is_fit;
    if (needed)
        agent->idle_threads++;
    else
        agent->threads--;
    pthread_mutex_unlock(&agent->lock);
    return needed;
}

static void serve(struct connection *connection)
{
    struct reader request;
    while (receive_request(connection, &request))
        serve_request(connection, &request);
    thaw(connection);
    close_and_reset(&connection->file);
    buffer_free(&connection->in);
    buffer_free(&connection->out);
}

static void *accept_and_serve(void *argument)
{
    struct agent *agent = argument;
    for (bool needed = true; needed;) {
        int socket = accept4(agent->listener, NULL, NULL, SOCK_CLOEXEC);
        if (socket < 0) {
            usleep(ACCEPT_RETRY_US); /* out of memory or descriptors */
            continue;
        }
        struct connection connection = {
            .agent = agent, .socket = socket, .file = -1, .frozen = -1, .outer_root = -1};
        register_connection(&connection);
        serve(&connection);
        needed = unregister_connection(&connection, leave_volume(&connection) == 0);
        close(socket);
    }
    return NULL;
}

int start_serving(struct agent *agent)
{
    int error = 0;
    pthread_mutex_lock(&agent->lock);
    while (!error && agent->idle_threads < MAX_IDLE_THREADS)
        error = add_thread(agent);
    pthread_mutex_unlock(&agent->lock);
    return error;
}

/* Closes all older connections, which in a restored guest have no other end. Their threads wake up
 * and release whatever they held. */
int call_drop_older(struct connection *connection, struct reader *arguments)
{
    if (!took_all(arguments))
        return EBADMSG;
    pthread_mutex_lock(&connection->agent->lock);
    for (struct connection *stale = connection->older; stale; stale = stale->older) {
        struct linger discard = {.l_onoff = 1};
        setsockopt(stale->socket, SOL_SOCKET, SO_LINGER, &discard, sizeof discard);
        shutdown(stale->socket, SHUT_RDWR);
    }
    pthread_mutex_unlock(&connection->agent->lock);
    return 0;
}
