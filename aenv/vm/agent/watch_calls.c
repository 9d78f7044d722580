/* The two ways to watch: as a stream that ends with its connection, or kept under a name, with a
 * thread of its own, so that it lasts through pause and fork. */
#include "watch.h"

#include <sys/eventfd.h>

enum { MAX_KEPT_WATCHES = 512, MAX_NAME_SIZE = 64 };

struct kept_watch {
    struct kept_watch *next;
    char name[MAX_NAME_SIZE];
    int stop;
    _Atomic unsigned holders;
    pthread_mutex_t lock; /* guards `watch` */
    struct watch watch;
};

static void put_root(struct buffer *out, const struct watch *watch)
{
    begin_item(out, 1);
    put_string(out, watch->root);
    end_item(out);
}

int call_watch(struct connection *connection, struct reader *arguments)
{
    struct watch watch;
    int error = watch_open(&watch, arguments);
    if (!error)
        put_root(&connection->out, &watch);
    while (!error && (error = wait_for(connection, watch.inotify, POLLIN, -1)) == 0) {
        watch_collect(&watch);
        buffer_swap(&connection->out, &watch.events);
        error = watch.error;
    }
    watch_close(&watch);
    return error;
}

static void release(struct kept_watch *kept)
{
    if (--kept->holders > 0)
        return;
    watch_close(&kept->watch);
    close_and_forget(&kept->stop);
    free(kept);
}

static void *collect_until_stopped(void *argument)
{
    struct kept_watch *kept = argument;
    struct pollfd both[] = {{kept->stop, POLLIN, 0}, {kept->watch.inotify, POLLIN, 0}};
    for (int error = 0; !error && !both[0].revents;) {
        poll(both, COUNT(both), -1);
        pthread_mutex_lock(&kept->lock);
        watch_collect(&kept->watch);
        error = kept->watch.error;
        pthread_mutex_unlock(&kept->lock);
    }
    release(kept);
    return NULL;
}

static int keep(struct agent *agent, struct kept_watch *kept)
{
    pthread_mutex_lock(&agent->lock);
    size_t count = 0;
    for (struct kept_watch *other = agent->watches; other; other = other->next)
        count++;
    kept->holders += 2; /* the table and the thread */
    int error = count < MAX_KEPT_WATCHES ? start_thread(collect_until_stopped, kept) : EMFILE;
    if (error) {
        kept->holders -= 2;
    } else {
        kept->next = agent->watches;
        agent->watches = kept;
    }
    pthread_mutex_unlock(&agent->lock);
    return error;
}

int call_keep_watch(struct connection *connection, struct reader *arguments)
{
    const char *name = take_string(arguments);
    if (strlen(name) >= MAX_NAME_SIZE)
        return EBADMSG;
    struct kept_watch *kept = malloc(sizeof *kept);
    if (!kept)
        return ENOMEM;
    *kept = (struct kept_watch){.stop = -1, .holders = 1, .lock = PTHREAD_MUTEX_INITIALIZER};
    strcpy(kept->name, name);
    int error = watch_open(&kept->watch, arguments);
    error = error ?: error_of(kept->stop = eventfd(0, EFD_CLOEXEC));
    error = error ?: keep(connection->agent, kept);
    release(kept);
    return error;
}

/* The caller releases what this returns. */
static struct kept_watch *hold(struct agent *agent, const char *name, bool take_out)
{
    pthread_mutex_lock(&agent->lock);
    struct kept_watch **link = &agent->watches;
    while (*link && strcmp((*link)->name, name) != 0)
        link = &(*link)->next;
    struct kept_watch *kept = *link;
    if (kept && take_out)
        *link = kept->next;
    else if (kept)
        kept->holders++;
    pthread_mutex_unlock(&agent->lock);
    return kept;
}

int call_drain_watch(struct connection *connection, struct reader *arguments)
{
    const char *name = take_string(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct kept_watch *kept = hold(connection->agent, name, false);
    if (!kept)
        return ENOENT;
    put_root(&connection->out, &kept->watch);
    int error = flush(connection);
    if (!error) {
        pthread_mutex_lock(&kept->lock);
        watch_collect(&kept->watch); /* the thread may not have seen what just happened */
        buffer_swap(&connection->out, &kept->watch.events);
        /* The events from before a loss are delivered first, and the loss by the next call. */
        error = connection->out.size ? 0 : kept->watch.error;
        pthread_mutex_unlock(&kept->lock);
    }
    release(kept);
    return error;
}

int call_end_watch(struct connection *connection, struct reader *arguments)
{
    const char *name = take_string(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct kept_watch *kept = hold(connection->agent, name, true);
    if (!kept)
        return ENOENT;
    eventfd_write(kept->stop, 1);
    release(kept);
    return 0;
}
