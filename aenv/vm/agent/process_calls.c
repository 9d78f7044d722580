/* Calls on processes: start, follow, list, signal, and write input. */
#include "cgroup.h"
#include "process.h"
#include "spawn.h"

#include <sys/eventfd.h>

enum { MAX_PROCESSES = 4096, MAX_LABELS_SIZE = 32 << 20 };

static void put_event(struct buffer *out, enum event event, int value)
{
    begin_item(out, 2);
    put_integer(out, event);
    put_integer(out, value);
    end_item(out);
}

static void unfollow(struct processes *table, struct process *process, struct follower *follower)
{
    pthread_mutex_lock(&table->lock);
    struct follower **link = &process->followers;
    while (*link != follower)
        link = &(*link)->next;
    *link = follower->next;
    table->queued -= follower->queue.size;
    process_update(table, process);
    pthread_mutex_unlock(&table->lock);
    buffer_free(&follower->queue);
}

/* Sends a process's events until it ends, the follower is dropped, or the node hangs up. */
static int stream(struct connection *connection, struct process *process, struct follower *follower)
{
    struct processes *table = connection->agent->processes;
    put_event(&connection->out, EVENT_START, process->pid);
    for (;;) {
        eventfd_t ignored;
        int error = wait_for(connection, follower->wake, POLLIN, -1);
        if (error)
            return error;
        eventfd_read(follower->wake, &ignored);

        pthread_mutex_lock(&table->lock);
        table->queued -= follower->queue.size;
        buffer_swap(&connection->out, &follower->queue);
        bool dropped = follower->dropped, ended = process->phase == ENDED;
        process_update(table, process);
        pthread_mutex_unlock(&table->lock);

        if (dropped)
            return ENOBUFS;
        if (ended) {
            put_event(&connection->out, EVENT_END, process->wait_status);
            return 0;
        }
    }
}

/* Adds a process to the table before it starts, with its first follower, so that neither its exit
 * nor its first output can be missed. */
static int add_process(struct processes *table, struct bytes label, struct follower *follower,
                       struct process **added)
{
    pthread_mutex_lock(&table->lock);
    size_t count = 0, labels_size = label.size;
    for (struct process *other = table->newest; other; other = other->next) {
        count += other->phase != ENDED;
        labels_size += other->label.size;
    }
    bool has_room = count < MAX_PROCESSES && labels_size <= MAX_LABELS_SIZE;
    struct process *process = has_room ? calloc(1, sizeof *process) : NULL;
    if (process && buffer_reserve(&process->label, label.size + 1)) {
        memcpy(process->label.data, label.data, process->label.size = label.size);
        process->followers = follower;
        process->cgroup = table->spare_count ? table->spare_cgroups[--table->spare_count]
                                             : ++table->last_cgroup;
        process->next = table->newest;
        *added = table->newest = process;
    } else {
        free(process);
    }
    pthread_mutex_unlock(&table->lock);
    return *added ? 0 : EAGAIN;
}

static int start(struct connection *connection, struct process *process, const struct plan *plan,
                 int64_t timeout_ms, bool kills_tree)
{
    struct processes *table = connection->agent->processes;
    int ends[3];
    int cgroup = cgroup_open(process->cgroup);
    int error = spawn(plan, &cgroup, &process->pid, ends, &connection->step);
    pthread_mutex_lock(&table->lock);
    if (cgroup < 0) {
        cgroup_remove(process->cgroup);
        process->cgroup = 0;
    }
    close_and_reset(&cgroup);
    if (error) {
        buffer_free(&process->label);
        process->pid = 0;
        process->phase = ENDED;
    } else {
        process->on_terminal = plan->input == INPUT_TERMINAL;
        process->kills_tree = kills_tree;
        process_begin(table, process, ends, timeout_ms);
    }
    pthread_mutex_unlock(&table->lock);
    return error;
}

static int spawn_and_stream(struct connection *connection, struct reader *arguments,
                            bool kills_tree)
{
    struct processes *table = connection->agent->processes;
    struct plan plan;
    take_plan(arguments, &plan);
    int64_t timeout_ms = take_integer(arguments);
    struct bytes label = take_bytes(arguments);

    struct follower follower = {.wake = eventfd(0, EFD_CLOEXEC)};
    struct process *process = NULL;
    int error = took_all(arguments) ? error_of(follower.wake) : EBADMSG;
    error = error ?: add_process(table, label, &follower, &process);
    error = error ?: start(connection, process, &plan, timeout_ms, kills_tree);
    free_plan(&plan);
    error = error ?: stream(connection, process, &follower);
    if (process)
        unfollow(table, process, &follower);
    close_and_reset(&follower.wake);
    return error;
}

/* Spares the node a round trip to read the files that it has planned the process from. */
static int compare_files(struct connection *connection, struct reader *arguments)
{
    for (size_t left = take_array(arguments); left > 0; left--) {
        bool is_pair = take_array(arguments) == 2;
        const char *path = take_string(arguments);
        struct bytes content = take_bytes(arguments);
        if (!is_pair || arguments->failed)
            return EBADMSG;
        if (!has_content(path, content)) {
            connection->step = "compare";
            return ESTALE;
        }
    }
    return 0;
}

int call_spawn(struct connection *connection, struct reader *arguments)
{
    return spawn_and_stream(connection, arguments, false);
}

int call_spawn_if(struct connection *connection, struct reader *arguments)
{
    return compare_files(connection, arguments) ?: spawn_and_stream(connection, arguments, false);
}

int call_spawn_tree(struct connection *connection, struct reader *arguments)
{
    return compare_files(connection, arguments) ?: spawn_and_stream(connection, arguments, true);
}

int call_follow(struct connection *connection, struct reader *arguments)
{
    struct processes *table = connection->agent->processes;
    int64_t pid = take_integer(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    /* Signalled from the start, in case the process has ended already. */
    struct follower follower = {.wake = eventfd(1, EFD_CLOEXEC)};
    if (follower.wake < 0)
        return errno;

    pthread_mutex_lock(&table->lock);
    struct process *process = process_find(table, pid);
    if (process) {
        follower.next = process->followers;
        process->followers = &follower;
        process_update(table, process);
    }
    pthread_mutex_unlock(&table->lock);

    int error = process ? stream(connection, process, &follower) : ESRCH;
    if (process)
        unfollow(table, process, &follower);
    close(follower.wake);
    return error;
}

int call_processes(struct connection *connection, struct reader *arguments)
{
    struct processes *table = connection->agent->processes;
    if (!took_all(arguments))
        return EBADMSG;
    pthread_mutex_lock(&table->lock);
    for (struct process *process = table->newest; process; process = process->next) {
        if (process->phase != RUNNING && process->phase != EXITED)
            continue;
        begin_item(&connection->out, 2);
        put_integer(&connection->out, process->pid);
        put_bytes(&connection->out, process->label.data, process->label.size);
        end_item(&connection->out);
    }
    pthread_mutex_unlock(&table->lock);
    return 0;
}

/* Returns the process with the table locked, or NULL with it unlocked. */
static struct process *lock_live(struct processes *table, int64_t pid)
{
    pthread_mutex_lock(&table->lock);
    struct process *process = process_find(table, pid);
    if (process && process->phase != ENDED)
        return process;
    pthread_mutex_unlock(&table->lock);
    return NULL;
}

static int send_signal(struct connection *connection, struct reader *arguments, bool to_tree)
{
    struct processes *table = connection->agent->processes;
    int64_t pid = take_integer(arguments);
    int signal = take_integer(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    pthread_mutex_lock(&table->lock);
    struct process *process = process_find_tree(table, pid);
    to_tree = to_tree || (process && process->kills_tree);
    uint64_t cgroup = process && to_tree ? process->cgroup : 0;
    int error = process && (cgroup || process->phase != ENDED) ? 0 : ESRCH;
    if (cgroup)
        process->tree_signalled = true;
    if (!error && process->phase != ENDED)
        error = to_tree ? process_signal_tree(table, process, signal)
                        : process_signal(table, process, signal);
    pthread_mutex_unlock(&table->lock);
    if (error || !cgroup)
        return error;
    error = cgroup_signal(cgroup, signal);
    return error == ENOENT || error == ENODEV ? 0 : error; /* all had just exited */
}

int call_signal(struct connection *connection, struct reader *arguments)
{
    return send_signal(connection, arguments, false);
}

int call_signal_tree(struct connection *connection, struct reader *arguments)
{
    return send_signal(connection, arguments, true);
}

int call_input(struct connection *connection, struct reader *arguments)
{
    struct processes *table = connection->agent->processes;
    int64_t pid = take_integer(arguments);
    bool to_terminal = take_boolean(arguments);
    struct bytes data = take_bytes(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct process *process = lock_live(table, pid);
    if (!process)
        return ESRCH;
    /* The write may wait, so it uses a descriptor that nobody else will close. */
    int fd = -1;
    int error = to_terminal != process->on_terminal
                    ? ENOTTY
                    : error_of(fd = fcntl(process->input, F_DUPFD_CLOEXEC, 0));
    pthread_mutex_unlock(&table->lock);
    error = error ?: write_all(connection, fd, data);
    close_and_reset(&fd);
    return error;
}

int call_close_input(struct connection *connection, struct reader *arguments)
{
    struct processes *table = connection->agent->processes;
    int64_t pid = take_integer(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct process *process = lock_live(table, pid);
    if (!process)
        return ESRCH;
    int error = process->on_terminal ? ENOTTY : 0;
    if (!error)
        close_and_reset(&process->input);
    pthread_mutex_unlock(&table->lock);
    return error;
}

int call_resize(struct connection *connection, struct reader *arguments)
{
    struct processes *table = connection->agent->processes;
    int64_t pid = take_integer(arguments);
    struct winsize size = {0};
    size.ws_col = take_integer(arguments);
    size.ws_row = take_integer(arguments);
    if (!took_all(arguments))
        return EBADMSG;
    struct process *process = lock_live(table, pid);
    if (!process)
        return ESRCH;
    int error = process->on_terminal ? error_of(ioctl(process->input, TIOCSWINSZ, &size)) : ENOTTY;
    pthread_mutex_unlock(&table->lock);
    return error;
}
