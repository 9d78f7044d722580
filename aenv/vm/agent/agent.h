/* What the agent's modules share: its state, a connection, and the calls.
 * See docs/internals/agent.md. */
#pragma once
#define _GNU_SOURCE

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "pack.h"
#include "unpack.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { PROTOCOL_VERSION = 1 };
/* The most that one read from a file, pipe or socket takes. */
enum { CHUNK_SIZE = 64 << 10 };
enum { MAX_VOLUMES = 16 };
enum { FROZEN_PROBE_SECONDS = 1 };

struct volume {
    _Atomic int root;     /* of its mount, or -1 */
    pthread_mutex_t lock; /* guards the rest */
    unsigned freezes;
};

struct agent {
    int listener;
    int random; /* opened at boot, since the guest may do anything to /dev later */
    struct processes *processes;
    _Atomic size_t unread_events; /* bytes in all watches' queues */
    struct volume volumes[MAX_VOLUMES];

    pthread_mutex_t lock;           /* guards the rest */
    struct connection *connections; /* newest first */
    unsigned threads, idle_threads;
    struct named_watch *watches;
    unsigned command_freezes;
};

/* One thread serves one connection, so a call may block without holding up any other. */
struct connection {
    struct connection *older;
    struct agent *agent;
    int socket;
    struct buffer in, out;
    size_t consumed;  /* how much of `in` has been served */
    bool finished;    /* nothing more can be sent */
    const char *step; /* which part of the current call failed, where errno alone cannot tell */

    /* Released when the connection ends, however it ends. */
    int file;
    int frozen;
    struct volume *frozen_volume;
    bool has_frozen_commands;
    int outer_root; /* while it is in a volume */
};

/* Functions that can fail return 0 or an errno value. */
static inline int error_of(long result)
{
    return result < 0 ? errno : 0;
}

static inline void close_and_reset(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

/* boot.c, systemd.c, network.c */
void require(bool success, const char *what);
void write_setting(const char *path, const char *value);
void load_boot_modules(void);
void enter_root_disk(void);
void hand_over_to_systemd(void);
int set_up_network(void);

/* server.c */
int start_thread(void *(*run)(void *), void *argument);
int start_serving(struct agent *agent);

/* connection.c */
bool receive_request(struct connection *connection, struct reader *request);
int flush(struct connection *connection);
int flush_if_full(struct connection *connection);
int wait_for(struct connection *connection, int fd, short events, int timeout_ms);
int write_all(struct connection *connection, int fd, struct bytes bytes);
void probe_peer(struct connection *connection, int interval_seconds);

/* process.c */
struct processes *create_process_table(void);
_Noreturn void supervise(struct processes *table);

/* path.c. Call release_path() even if resolve_path() failed. It returns `error`. */
struct resolved_path {
    int folder;
    const char *rest; /* relative to `folder` */
    int open_flags;
    char path[PATH_MAX];
};
int resolve_path(struct resolved_path *at, const char *path, bool follow_last);
int release_path(struct resolved_path *at, int error);
void trust_links(bool trust);

/* tree.c */
struct dirent;
int is_child(const struct dirent *entry);
typedef int visitor(void *context, const char *path, bool is_directory);
int walk(char path[PATH_MAX], int64_t depth, visitor *visit, void *context);
int put_entry(struct buffer *out, const char *path, const char *xattr_prefix);

/* file.c */
bool has_content(const char *path, struct bytes expected);
int put_content(struct connection *connection, int file, int64_t limit);

/* volume.c */
void init_volumes(struct agent *agent);
int thaw_volume(struct connection *connection);
int leave_volume(struct connection *connection);

/* system.c */
int thaw(struct connection *connection);

/* calls.c. A call takes its arguments, may put items in `out`, and returns its status. */
void serve_request(struct connection *connection, struct reader *request);
typedef int call(struct connection *connection, struct reader *arguments);

/* server.c, dial.c */
call call_drop_older, call_dial;
/* system.c */
call call_set_clock, call_seed, call_set_hostname;
call call_mount, call_unmount, call_statfs, call_sync, call_freeze, call_thaw;
call call_freeze_commands;
/* volume.c */
call call_mount_volume, call_grow_volume, call_freeze_volume, call_enter_volume;
/* content.c */
call call_describe, call_export, call_set_attributes, call_link, call_link_file;
/* file.c */
call call_open, call_read, call_write, call_close;
call call_fstat, call_fchown, call_fchmod, call_set_xattr, call_remove_xattr;
/* tree.c */
call call_stat, call_list, call_mkdir, call_symlink, call_rename, call_remove;
/* watch_calls.c */
call call_watch, call_keep_watch, call_drain_watch, call_end_watch;
/* process_calls.c */
call call_spawn, call_spawn_if, call_spawn_tree, call_follow, call_processes;
call call_signal, call_signal_tree, call_input, call_close_input, call_resize;
