/* The table of the processes that the node started, and the fan-out of their output.
 *
 * The main thread supervises: it reaps, keeps deadlines, and copies output to each follower's
 * queue, from which that follower's thread sends it. Nothing here blocks with the lock held. */
#pragma once

#include "agent.h"

/* The first field of each item in a process's stream. */
enum event { EVENT_START, EVENT_STDOUT, EVENT_STDERR, EVENT_TERMINAL, EVENT_END };

enum phase {
    STARTING,
    RUNNING,
    EXITED, /* reaped, but something that it left behind may still write to its pipes */
    ENDED,  /* retained for a while, for a follower that attaches late */
};

struct follower {
    struct follower *next;
    int wake; /* an eventfd */
    struct buffer queue;
    bool dropped;
};

struct output {
    struct process *process;
    int fd;
    enum event event;
};

struct process {
    struct process *next;
    pid_t pid;
    enum phase phase;
    bool reaped;
    int wait_status;
    bool on_terminal;
    bool signalled;
    bool tree_signalled;        /* if so, its cgroup is not reused: the signal may be under way */
    bool kills_tree;            /* whether its timeout and every signal hit its whole cgroup */
    uint64_t cgroup;            /* 0 for none; an entry is kept for as long as it has one */
    bool reading;               /* whether the outputs are in the epoll set */
    int64_t kill_at, expires_at; /* monotonic milliseconds; 0 for no deadline */
    int64_t sweep_at;            /* when to try next to free it, once it has ended */
    int input;
    struct output outputs[2];
    struct follower *followers;
    struct buffer label;
};

struct processes {
    int epoll, child_signals, timer;
    pthread_mutex_t lock;   /* guards the rest, and is held around every function below */
    struct process *newest; /* only the main thread takes any out */
    int64_t timer_at;
    uint64_t last_cgroup;
    uint64_t spare_cgroups[16]; /* making and removing one costs a quarter of a short command */
    size_t spare_count;
    size_t queued; /* bytes in all followers' queues */
};

struct process *process_find(struct processes *table, int64_t pid);
void process_begin(struct processes *table, struct process *process, const int ends[3],
                   int64_t timeout_ms);
int process_signal(struct processes *table, struct process *process, int signal);
/* Does what cannot block, which for SIGKILL is all. Follow it with cgroup_signal(), unlocked.
 * A process that has no cgroup, since the guest has unmounted them, has only its process group. */
int process_signal_tree(struct processes *table, struct process *process, int signal);
/* Finds a process that is live, or that has ended and left others behind in its cgroup. */
struct process *process_find_tree(struct processes *table, int64_t pid);
/* Updates the phase and the epoll set. Call it after any change to a process or its followers. */
void process_update(struct processes *table, struct process *process);
