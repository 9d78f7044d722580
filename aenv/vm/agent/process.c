#include "process.h"
#include "cgroup.h"

#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>
#include <sys/wait.h>

enum {
    /* Output is read while some follower has less than this queued: the fastest sets the pace. */
    READ_AHEAD = 128 << 10,
    /* A slower one is dropped when it, or all of the slower ones together, are this far behind. */
    MAX_LAG = 16 << 20,
    MAX_TOTAL_LAG = 64 << 20,
    /* The most that a pipe can hold, by the kernel's default limit. */
    MAX_LAST_OUTPUT = 1 << 20,
    RETENTION_MS = 30000,
    EVENTS_PER_WAKE = 16,
};

/* From here on a deadline could overflow, and would never be reached. */
static const int64_t NO_TIMEOUT_MS = INT64_MAX / 2;

static int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int add_to_epoll(struct processes *table, int fd, void *source)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = source};
    return epoll_ctl(table->epoll, EPOLL_CTL_ADD, fd, &event);
}

struct processes *create_process_table(void)
{
    struct processes *table = malloc(sizeof *table);
    require(table, "allocate the process table");
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    *table = (struct processes){
        .epoll = epoll_create1(EPOLL_CLOEXEC),
        .child_signals = signalfd(-1, &child, SFD_NONBLOCK | SFD_CLOEXEC),
        .timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC),
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    require(add_to_epoll(table, table->child_signals, &table->child_signals) == 0 &&
                add_to_epoll(table, table->timer, &table->timer) == 0,
            "make the event loop");
    return table;
}

struct process *process_find(struct processes *table, int64_t pid)
{
    for (struct process *process = table->newest; process; process = process->next)
        if (process->pid == pid && process->phase != STARTING)
            return process->phase != ENDED || now_ms() < process->expires_at ? process : NULL;
    return NULL;
}

static void release_cgroup(struct processes *table, struct process *process)
{
    if (!process->cgroup)
        return;
    /* Some kernels kill whatever starts in a cgroup that was once killed. */
    bool is_reusable = !process->tree_signalled && WIFEXITED(process->wait_status);
    bool has_room = table->spare_count < COUNT(table->spare_cgroups);
    if (is_reusable && has_room && cgroup_is_idle(process->cgroup))
        table->spare_cgroups[table->spare_count++] = process->cgroup;
    else if (!cgroup_remove(process->cgroup))
        return;
    process->cgroup = 0;
}

struct process *process_find_tree(struct processes *table, int64_t pid)
{
    struct process *process = table->newest;
    while (process && (process->pid != pid || process->phase == STARTING))
        process = process->next;
    if (!process || process->phase != ENDED)
        return process;
    release_cgroup(table, process);
    return process->cgroup && pid > 0 ? process : NULL;
}

/* Output */

static bool wants_output(const struct process *process)
{
    bool followed = false;
    for (struct follower *follower = process->followers; follower; follower = follower->next) {
        if (follower->dropped)
            continue;
        if (follower->queue.size < READ_AHEAD)
            return true;
        followed = true;
    }
    return !followed; /* with nobody to read it, output is thrown away */
}

static void set_reading(struct processes *table, struct process *process, bool reading)
{
    if (process->reading == reading)
        return;
    process->reading = reading;
    for (struct output *output = process->outputs; output < process->outputs + 2; output++)
        if (output->fd >= 0 && reading)
            add_to_epoll(table, output->fd, output);
        else if (output->fd >= 0)
            epoll_ctl(table->epoll, EPOLL_CTL_DEL, output->fd, NULL);
}

static void close_output(struct processes *table, struct output *output)
{
    if (output->fd >= 0)
        epoll_ctl(table->epoll, EPOLL_CTL_DEL, output->fd, NULL);
    close_and_reset(&output->fd);
}

static void deliver(struct processes *table, struct follower *follower, enum event event,
                    struct bytes data)
{
    struct buffer *queue = &follower->queue;
    size_t before = queue->size;
    begin_item(queue, 2);
    put_integer(queue, event);
    put_bytes(queue, data.data, data.size);
    end_item(queue);
    table->queued += queue->size - before;
    if (before == 0)
        eventfd_write(follower->wake, 1);
}

/* Copies one chunk of output to each follower, and returns its size. */
static size_t read_output(struct processes *table, struct output *output)
{
    uint8_t chunk[CHUNK_SIZE];
    if (output->fd < 0)
        return 0;
    ssize_t count = read(output->fd, chunk, sizeof chunk);
    if (count <= 0) {
        if (count == 0 || errno != EAGAIN)
            close_output(table, output);
        return 0;
    }
    for (struct follower *each = output->process->followers; each; each = each->next)
        if (!each->dropped)
            deliver(table, each, output->event, (struct bytes){chunk, count});
    return count;
}

/* Drops followers that lag. Call it only if one keeps up, so that a lone slow one stays. */
static void drop_slow_followers(struct processes *table, struct process *process)
{
    for (struct follower *follower = process->followers; follower; follower = follower->next) {
        size_t lag = follower->queue.size;
        if (lag > MAX_LAG || (lag > READ_AHEAD && table->queued > MAX_TOTAL_LAG)) {
            table->queued -= lag;
            buffer_free(&follower->queue);
            follower->dropped = true;
        }
    }
}

/* Lifecycle */

static void end_process(struct processes *table, struct process *process)
{
    for (struct output *output = process->outputs; output < process->outputs + 2; output++) {
        size_t total = 0, count;
        while (total < MAX_LAST_OUTPUT && (count = read_output(table, output)) > 0)
            total += count;
        close_output(table, output);
    }
    close_and_reset(&process->input);
    buffer_free(&process->label);
    process->phase = ENDED;
    process->kill_at = 0;
    process->sweep_at = process->expires_at = now_ms() + RETENTION_MS;
    for (struct follower *follower = process->followers; follower; follower = follower->next)
        eventfd_write(follower->wake, 1);
    release_cgroup(table, process);
}

void process_update(struct processes *table, struct process *process)
{
    if (process->phase == RUNNING && process->reaped)
        process->phase = EXITED;
    bool drained = process->outputs[0].fd < 0 && process->outputs[1].fd < 0;
    if (process->phase == EXITED && (drained || process->signalled || process->on_terminal))
        end_process(table, process);
    if (process->phase == RUNNING || process->phase == EXITED)
        set_reading(table, process, wants_output(process));
}

static void set_timer(struct processes *table, int64_t at)
{
    struct itimerspec timer = {.it_value = {at / 1000, at % 1000 * 1000000}};
    table->timer_at = at;
    timerfd_settime(table->timer, TFD_TIMER_ABSTIME, &timer, NULL);
}

static void schedule_timer(struct processes *table, int64_t at)
{
    if (at && (!table->timer_at || at < table->timer_at))
        set_timer(table, at);
}

void process_begin(struct processes *table, struct process *process, const int ends[3],
                   int64_t timeout_ms)
{
    enum event first = process->on_terminal ? EVENT_TERMINAL : EVENT_STDOUT;
    for (struct process *older = process->next; older; older = older->next)
        if (older->pid == process->pid && older->phase == ENDED)
            older->pid = 0; /* or a signal for this one could later reach what that left behind */
    process->phase = RUNNING;
    process->input = ends[STDIN_FILENO];
    process->outputs[0] = (struct output){process, ends[STDOUT_FILENO], first};
    process->outputs[1] = (struct output){process, ends[STDERR_FILENO], EVENT_STDERR};
    process->kill_at = timeout_ms > 0 && timeout_ms < NO_TIMEOUT_MS ? now_ms() + timeout_ms : 0;
    schedule_timer(table, process->kill_at);
    process_update(table, process);
}

/* Sends a signal. Reaping also takes the lock, so the pid cannot have been reused. */
int process_signal(struct processes *table, struct process *process, int signal)
{
    if (!process->reaped && kill(process->pid, signal) != 0)
        return errno;
    process->signalled = true;
    process_update(table, process);
    return 0;
}

int process_signal_tree(struct processes *table, struct process *process, int signal)
{
    process->tree_signalled = true;
    if (process->cgroup && signal == SIGKILL)
        cgroup_kill(process->cgroup);
    else if (!process->cgroup && !process->reaped && kill(-process->pid, signal) != 0)
        return errno;
    /* After any other signal its pipes stay open, for those that print as they shut down. */
    return signal == SIGKILL ? process_signal(table, process, SIGKILL) : 0;
}

static void reap(struct processes *table)
{
    struct signalfd_siginfo ignored;
    TEMP_FAILURE_RETRY(read(table->child_signals, &ignored, sizeof ignored));
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
        struct process *process = table->newest;
        while (process && (process->pid != pid || process->reaped))
            process = process->next;
        if (!process)
            continue; /* an orphan */
        process->reaped = true;
        process->wait_status = status;
        process_update(table, process);
    }
}

static void kill_overdue(struct processes *table)
{
    int64_t now = now_ms();
    set_timer(table, 0);
    for (struct process *process = table->newest; process; process = process->next) {
        if (process->kill_at && process->kill_at <= now) {
            process->kill_at = 0;
            (process->kills_tree ? process_signal_tree : process_signal)(table, process, SIGKILL);
        }
        schedule_timer(table, process->kill_at);
    }
}

/* Frees expired entries. It runs on each exit and not on a timer, so an idle guest sleeps. */
static void free_expired(struct processes *table)
{
    int64_t now = now_ms();
    for (struct process **link = &table->newest; *link;) {
        struct process *process = *link;
        bool is_due = process->phase == ENDED && process->sweep_at <= now && !process->followers;
        if (is_due) {
            release_cgroup(table, process);
            process->sweep_at = now + RETENTION_MS;
        }
        if (is_due && !process->cgroup) {
            *link = process->next;
            free(process);
        } else {
            link = &process->next;
        }
    }
}

static void forward_output(struct processes *table, struct output *output)
{
    struct process *process = output->process;
    if (!process->reading)
        return;
    drop_slow_followers(table, process);
    read_output(table, output);
    process_update(table, process);
}

_Noreturn void supervise(struct processes *table)
{
    for (;;) {
        struct epoll_event events[EVENTS_PER_WAKE];
        int count = epoll_wait(table->epoll, events, COUNT(events), -1);
        bool children_ended = false;
        pthread_mutex_lock(&table->lock);
        for (int i = 0; i < count; i++) {
            void *source = events[i].data.ptr;
            if (source == &table->child_signals)
                children_ended = true;
            else if (source == &table->timer)
                kill_overdue(table);
            else
                forward_output(table, source);
        }
        if (children_ended) {
            reap(table);
            free_expired(table);
        }
        pthread_mutex_unlock(&table->lock);
    }
}
